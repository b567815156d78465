#include "probe_thread.h"
#include "os/system.h"

#include <semaphore.h>
#include <signal.h>

enum { PROBE_MS = 1000, GIL_MS = 1000, PYTHON_MS = 3000 };

typedef enum { ABSENT, STARTING, IDLE, PROBING, AWAITING_GIL, IN_PYTHON } Step;

static _Atomic Step step;
static sem_t request;
static _Atomic GpuState state;
static DeadContexts dead;
static PyObject *python_reporter;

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
            state = contexts_probe(&dead);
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
    dead.devices = 0;
    bool finished = ask(PROBING) && wait_for_end_of(PROBING, PROBE_MS);
    if (dead.devices)
        return (GpuVerdict){GPU_DEAD, dead.devices, dead.codes};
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
