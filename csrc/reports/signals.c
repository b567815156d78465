/* The signal handler. It takes no lock and allocates nothing, and each of its waits has a limit.
 * What cannot be done that way is left to others: CUDA and Python to the probe thread, and files
 * and other threads' frames to the writer. Afterwards the signal does what it would have done. */
#include "signals.h"
#include "os/system.h"
#include "probe_thread.h"
#include "recorder/ring.h"
#include "writer_process.h"

#include <errno.h>
#include <signal.h>
#include <sys/prctl.h>
#include <unistd.h>

enum { LONGEST_REPORT_MS = 12000 }; /* more than all the limits of one handler together */

typedef struct {
    int number;
    bool installed;
    struct sigaction previous;
} Handler;

static Handler handlers[] = {
    {.number = SIGTERM}, {.number = SIGABRT}, {.number = SIGSEGV}, {.number = SIGBUS}};
enum { HANDLER_COUNT = sizeof handlers / sizeof *handlers };

static _Atomic(PreparedReport *) prepared;
static atomic_bool is_reporting;

static bool is_bad_access(int number)
{
    return number == SIGSEGV || number == SIGBUS;
}

static void write_report(int number, bool is_fatal)
{
    Facts facts = {.prepared = prepared, .signal = number};
    if (!facts.prepared)
        return;
    clock_gettime(CLOCK_REALTIME, &facts.time);
    prctl(PR_GET_NAME, facts.thread);
    facts.gpu = probe_thread_probe();
    bool is_dead = facts.gpu.state == GPU_DEAD;
    if (number == SIGTERM && !is_dead && !facts.prepared->is_rank)
        return;
    write_in_other_process(&facts);
    /* After a bad access the heap is suspect, and a GIL that this thread holds will never come. */
    if (is_dead && is_fatal && !is_bad_access(number) && Py_IsInitialized() && !PyGILState_Check())
        probe_thread_report_from_python();
}

static bool claim_reporting(void)
{
    for (int waited = 0; waited < LONGEST_REPORT_MS; waited++) {
        if (!atomic_exchange(&is_reporting, true))
            return true;
        system_sleep_ns(NS_PER_MS);
    }
    return false;
}

/* Another thread must not turn a death by signal into a clean exit while the handler is at work. */
static void wait_at_exit(void)
{
    if (claim_reporting())
        is_reporting = false;
}

static void die(const Handler *entry)
{
    sigset_t only;
    sigemptyset(&only);
    sigaddset(&only, entry->number);
    sigaction(entry->number, &entry->previous, NULL);
    (void)raise(entry->number);
    pthread_sigmask(SIG_UNBLOCK, &only, NULL);
}

static void handle(int number, siginfo_t *details, void *context)
{
    int saved_errno = errno;
    const Handler *entry = handlers;
    while (entry->number != number)
        entry++;
    struct sigaction previous = entry->previous;
    bool is_default = previous.sa_handler == SIG_DFL;
    bool is_claimed = claim_reporting();
    if (is_claimed)
        write_report(number, is_default || number == SIGABRT);
    if (is_default)
        die(entry);
    if (is_claimed)
        is_reporting = false;
    errno = saved_errno;
    if (is_default)
        return;
    if (previous.sa_flags & SA_SIGINFO)
        previous.sa_sigaction(number, details, context);
    else
        previous.sa_handler(number);
}

static bool should_leave_alone(int number, const struct sigaction *current)
{
    if (current->sa_handler == SIG_IGN)
        return true;
    /* A container's first process ignores a SIGTERM that it has no handler for. */
    if (current->sa_handler == SIG_DFL)
        return number == SIGTERM && getpid() == 1;
    /* Some runtimes recover from bad accesses as a matter of course. */
    return is_bad_access(number);
}

static int install(Handler *entry)
{
    struct sigaction current;
    if (sigaction(entry->number, NULL, &current) < 0)
        return -1;
    entry->installed = current.sa_sigaction == handle;
    if (entry->installed || should_leave_alone(entry->number, &current))
        return 0;
    entry->previous = current;
    struct sigaction ours = current; /* so that SA_RESTART stays the program's choice */
    ours.sa_sigaction = handle;
    ours.sa_flags |= SA_SIGINFO | SA_ONSTACK;
    for (int i = 0; i < HANDLER_COUNT; i++) {
        if (handlers[i].number != entry->number || !(current.sa_flags & SA_NODEFER))
            sigaddset(&ours.sa_mask, handlers[i].number);
    }
    entry->installed = sigaction(entry->number, &ours, NULL) == 0;
    return entry->installed ? 0 : -1;
}

/* A handler that has since been put in front of ours may call it, so ours then stays in that chain
 * and is not installed twice, which would make a loop. */
static int uninstall(Handler *entry)
{
    struct sigaction current;
    if (sigaction(entry->number, NULL, &current) < 0)
        return -1;
    if (current.sa_sigaction != handle)
        return 0;
    entry->installed = false;
    return sigaction(entry->number, &entry->previous, NULL);
}

static int install_if_absent(Handler *entry)
{
    struct sigaction current;
    if (sigaction(entry->number, NULL, &current) < 0)
        return -1;
    return entry->installed && current.sa_handler != SIG_DFL ? 0 : install(entry);
}

static void set_prepared(PreparedReport *fresh)
{
    PreparedReport *old = atomic_exchange(&prepared, fresh);
    if (!is_reporting) /* otherwise a handler may be reading it, and it is left */
        free(old);
}

/* arm_signal_reports(path, header, written, not_written, is_rank, report_from_python): see
 * PreparedReport. */
static PyObject *arm(PyObject *Py_UNUSED(module), PyObject *args)
{
    static bool waits_at_exit;
    const char *path = NULL;
    const char *header = NULL;
    const char *written = NULL;
    const char *not_written = NULL;
    int is_rank = 0;
    PyObject *report_from_python = NULL;
    if (!PyArg_ParseTuple(args, "yyyypO", &path, &header, &written, &not_written, &is_rank,
                          &report_from_python))
        return NULL;
    if (!waits_at_exit && atexit(wait_at_exit) != 0)
        return PyErr_NoMemory();
    waits_at_exit = true;
    PreparedReport *fresh = prepared_report_new(path, header, written, not_written, is_rank);
    if (!fresh)
        return PyErr_NoMemory();
    set_prepared(fresh);
    probe_thread_set_reporter(report_from_python);
    ring_on_add(probe_thread_start);
    for (int i = 0; i < HANDLER_COUNT; i++) {
        if (install_if_absent(&handlers[i]) < 0)
            return PyErr_SetFromErrno(PyExc_OSError);
    }
    Py_RETURN_NONE;
}

static PyObject *disarm(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    set_prepared(NULL);
    ring_on_add(NULL);
    for (int i = 0; i < HANDLER_COUNT; i++) {
        if (uninstall(&handlers[i]) < 0)
            return PyErr_SetFromErrno(PyExc_OSError);
    }
    Py_RETURN_NONE;
}

/* call_and_rearm(_signal.signal, number, handler). Python's handler replaces ours and calls nobody,
 * so ours goes back in front of it. Being C, this adds no frame to a traceback. */
static PyObject *call_and_rearm(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *function = NULL;
    PyObject *number = NULL;
    PyObject *handler = NULL;
    if (!PyArg_ParseTuple(args, "OOO:signal", &function, &number, &handler))
        return NULL;
    PyObject *result = PyObject_CallFunctionObjArgs(function, number, handler, NULL);
    long changed = result ? PyLong_AsLong(number) : 0;
    if (changed == -1 && PyErr_Occurred())
        Py_CLEAR(result);
    for (int i = 0; i < HANDLER_COUNT; i++) {
        if (handlers[i].number != changed)
            continue;
        handlers[i].installed = false;
        if (prepared)
            (void)install(&handlers[i]); /* the program's own call has succeeded either way */
    }
    return result;
}

static PyObject *start_probe_thread(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    if (prepared)
        probe_thread_start();
    Py_RETURN_NONE;
}

void signals_after_fork(void)
{
    is_reporting = false;
    set_prepared(NULL); /* it names the parent */
    probe_thread_after_fork();
}

PyMethodDef signals_methods[] = {
    {"arm_signal_reports", arm, METH_VARARGS, NULL},
    {"call_and_rearm", call_and_rearm, METH_VARARGS, NULL},
    {"disarm_signal_reports", disarm, METH_NOARGS, NULL},
    {"start_probe_thread", start_probe_thread, METH_NOARGS, NULL},
    {0},
};
