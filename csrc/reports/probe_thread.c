#include "probe_thread.h"
#include "gpu/device.h"
#include "os/system.h"

#include <semaphore.h>
#include <signal.h>

enum { PROBE_MS = 1000, GIL_MS = 1000, PYTHON_MS = 3000 };

typedef enum { ABSENT, STARTING, IDLE, PROBING, AWAITING_GIL, IN_PYTHON } Step;

static _Atomic Step step;
static sem_t request;
/* Filled in as the probe goes, since one stuck GPU must not hide the death of another. */
static _Atomic GpuState state;
static _Atomic DeviceSet dead;
static atomic_int codes[MAX_DEVICES];
static PyObject *python_reporter;

static GpuState probe_all(void)
{
    GpuState found = GPU_UNKNOWN;
    int count = 0;
    if (!driver_open(false) || CU(cuDeviceGetCount, &count).code)
        return found;
    bool doubtful = false;
    for (int ordinal = 0; ordinal < Py_MIN(count, MAX_DEVICES); ordinal++) {
        bool active = false;
        Status status = device_has_context(ordinal, &active);
        if (!status.code && active) {
            size_t free_bytes = 0;
            ContextScope scope;
            status = device_enter(&scope, ordinal, NEED_STREAM);
            status = device_leave(&scope,
                                  status.code ? status : device_probe(scope.device, &free_bytes));
            found = GPU_ALIVE;
        }
        if (is_sticky(status.code)) {
            codes[ordinal] = status.code;
            dead |= (DeviceSet)1 << ordinal;
        }
        doubtful |= status.code != 0;
    }
    return doubtful ? GPU_UNKNOWN : found;
}

static void report_from_python(void)
{
    PyGILState_STATE gil = PyGILState_Ensure();
    step = IN_PYTHON;
    PyObject *function = Py_NewRef(python_reporter);
    PyObject *result = PyObject_CallNoArgs(function);
    if (!result)
        PyErr_WriteUnraisable(function);
    Py_XDECREF(result);
    Py_DECREF(function);
    PyGILState_Release(gil);
}

static void *serve(void *Py_UNUSED(unused))
{
    for (;;) {
        if (sem_wait(&request) < 0)
            continue;
        if (step == PROBING)
            state = probe_all();
        else
            report_from_python();
        step = IDLE;
    }
    return NULL;
}

void probe_thread_start(void)
{
    Step expected = ABSENT;
    if (step != ABSENT || !atomic_compare_exchange_strong(&step, &expected, STARTING))
        return;
    /* The thread inherits the mask: a handler that ran on it would wait for itself. */
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    if (sem_init(&request, 0, 0) < 0 || pthread_sigmask(SIG_SETMASK, &all, &before) != 0)
        return;
    pthread_t thread;
    if (pthread_create(&thread, NULL, serve, NULL) == 0) {
        pthread_setname_np(thread, "cudadbg-report");
        pthread_detach(thread);
        step = IDLE;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void probe_thread_set_reporter(PyObject *function)
{
    Py_XSETREF(python_reporter, Py_NewRef(function));
}

static bool ask(Step task)
{
    Step expected = IDLE;
    return atomic_compare_exchange_strong(&step, &expected, task) && sem_post(&request) == 0;
}

static bool wait_for_end_of(Step task, int milliseconds)
{
    int64_t deadline = system_now_ns() + (int64_t)milliseconds * NS_PER_MS;
    while (step == task && system_now_ns() < deadline)
        system_sleep_ns(NS_PER_MS);
    return step != task;
}

GpuVerdict probe_thread_probe(void)
{
    dead = 0;
    bool finished = ask(PROBING) && wait_for_end_of(PROBING, PROBE_MS);
    if (dead)
        return (GpuVerdict){GPU_DEAD, dead, codes};
    return (GpuVerdict){.state = finished ? state : GPU_UNKNOWN};
}

void probe_thread_report_from_python(void)
{
    if (ask(AWAITING_GIL) && wait_for_end_of(AWAITING_GIL, GIL_MS))
        wait_for_end_of(IN_PYTHON, PYTHON_MS);
}

void probe_thread_after_fork(void)
{
    step = ABSENT;
}
