#include "probe_thread.h"
#include "os/system.h"
#include "recorder/unseen.h"

#include <semaphore.h>
#include <signal.h>

enum { PROBE_MS = 1000, GIL_MS = 1000, PYTHON_MS = 5000 };

typedef enum { ABSENT, STARTING, IDLE, PROBING, AWAITING_GIL, IN_PYTHON } Step;

static _Atomic Step step;
static atomic_bool is_terminating;
static sem_t request;
static _Atomic GpuState state;
static DeadContexts dead;
static PyObject *python_reporter;

static bool wait_for_end_of(Step task, int milliseconds)
{
    int64_t deadline = system_now_ns() + (int64_t)milliseconds * NS_PER_MS;
    while (step == task && system_now_ns() < deadline)
        system_sleep_ns(NS_PER_MS);
    return step != task;
}

static void wait_for_python(void)
{
    if (wait_for_end_of(AWAITING_GIL, GIL_MS))
        wait_for_end_of(IN_PYTHON, PYTHON_MS);
}

static void call_reporter(void)
{
    step = IN_PYTHON;
    PyObject *function = Py_NewRef(python_reporter);
    PyObject *result = PyObject_CallNoArgs(function);
    if (!result)
        PyErr_WriteUnraisable(function);
    Py_XDECREF(result);
    Py_DECREF(function);
}

static void terminate(void)
{
    sigset_t only;
    sigemptyset(&only);
    sigaddset(&only, SIGTERM);
    sigaction(SIGTERM, &(struct sigaction){.sa_handler = SIG_DFL}, NULL);
    (void)raise(SIGTERM);
    pthread_sigmask(SIG_UNBLOCK, &only, NULL);
}

static int report_and_terminate(void *Py_UNUSED(unused))
{
    if (is_terminating) { /* a forked child inherits the pending call, but not the signal */
        call_reporter();
        terminate();
    }
    return 0;
}

static void *serve(void *Py_UNUSED(unused))
{
    for (;;) {
        if (sem_wait(&request) < 0)
            continue;
        if (is_terminating) {
            wait_for_python();
            terminate();
        } else if (step == PROBING) {
            state = contexts_probe(&dead);
            if (dead.devices)
                unseen_search();
        } else {
            PyGILState_STATE gil = PyGILState_Ensure();
            call_reporter();
            PyGILState_Release(gil);
        }
        step = IDLE;
    }
    return NULL;
}

void probe_thread_start(void)
{
    Step expected = ABSENT;
    if (step != ABSENT || !atomic_compare_exchange_strong(&step, &expected, STARTING))
        return;
    if (sem_init(&request, 0, 0) == 0 && system_start_thread("cudadbg-report", serve))
        step = IDLE;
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
    if (ask(AWAITING_GIL))
        wait_for_python();
}

bool probe_thread_terminate_after_python(void)
{
    if (step != IDLE)
        return false;
    is_terminating = true;
    /* The thread is asked first: adding the call takes a lock, which this thread may be holding. */
    return ask(AWAITING_GIL) && Py_AddPendingCall(report_and_terminate, NULL) == 0;
}

void probe_thread_after_fork(void)
{
    step = ABSENT;
    is_terminating = false;
}
