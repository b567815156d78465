/* The signal handler. It takes no lock and allocates nothing, and each of its waits has a limit.
 * What cannot be done that way is left to others: CUDA and Python to the probe thread, and files
 * and other threads' frames to the writer. Afterwards the signal does what it would have done. */
#include "signals.h"
#include "monitor.h"
#include "os/system.h"
#include "probe_thread.h"
#include "writer_process.h"

#include <errno.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { LONGEST_REPORT_MS = 14000 }; /* more than all the limits of one handler together */

typedef struct {
    int number;
    bool installed;
    struct sigaction previous;
} Handler;

static Handler handlers[] = {
    {.number = SIGTERM}, {.number = SIGABRT}, {.number = SIGSEGV}, {.number = SIGBUS}};
enum { HANDLER_COUNT = sizeof handlers / sizeof *handlers };

static _Atomic(PreparedReport *) prepared;
static atomic_bool is_reporting, catches_endings;

static bool is_bad_access(int number)
{
    return number == SIGSEGV || number == SIGBUS;
}

/* Returns whether a context was found dead. */
static bool write_report(int number)
{
    Facts facts = {.prepared = prepared, .signal = number};
    if (!facts.prepared)
        return false;
    clock_gettime(CLOCK_REALTIME, &facts.time);
    prctl(PR_GET_NAME, facts.thread);
    facts.gpu = probe_thread_probe();
    bool is_dead = facts.gpu.state == GPU_DEAD;
    if (number != SIGTERM || is_dead || facts.prepared->reports_sigterm)
        write_in_other_process(&facts);
    return is_dead;
}

/* Lets Python word what it knows. Returns true if the process will die only after that. */
static bool hand_to_python(int number)
{
    /* After a bad access the heap is suspect. */
    if (is_bad_access(number) || !Py_IsInitialized())
        return false;
    if (!PyGILState_Check()) {
        probe_thread_report_from_python();
        return false;
    }
    /* A GIL that this thread holds will never come to another, and an abort cannot be put off. */
    return number == SIGTERM && syscall(SYS_gettid) == getpid() &&
           probe_thread_terminate_after_python();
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

static bool prepare_to_wait_at_exit(void)
{
    static atomic_bool is_prepared;
    return atomic_exchange(&is_prepared, true) || atexit(wait_at_exit) == 0;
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
    bool has_news = is_claimed && (write_report(number) || monitor_may_have_failure());
    if (has_news && (is_default || number == SIGABRT) && hand_to_python(number)) {
        errno = saved_errno;
        return;
    }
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

/* Of Python's own handlers, only that module's lets the signal in again, in order to die of it. */
static bool is_faulthandler(const struct sigaction *action)
{
    return action->sa_flags & SA_NODEFER &&
           system_in_same_library((const void *)action->sa_handler, (const void *)Py_IsInitialized);
}

static bool should_leave_alone(int number, const struct sigaction *current)
{
    if (current->sa_handler == SIG_IGN)
        return true;
    /* A container's first process ignores a SIGTERM that it has no handler for. */
    if (current->sa_handler == SIG_DFL)
        return number == SIGTERM && getpid() == 1;
    /* Some runtimes recover from bad accesses as a matter of course. */
    return is_bad_access(number) && !is_faulthandler(current);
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

/* arm_signal_reports(path, header, written, not_written, reports_sigterm): see PreparedReport. */
static PyObject *arm(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *path = NULL;
    const char *header = NULL;
    const char *written = NULL;
    const char *not_written = NULL;
    int reports_sigterm = 0;
    if (!PyArg_ParseTuple(args, "yyyyp", &path, &header, &written, &not_written, &reports_sigterm))
        return NULL;
    if (!prepare_to_wait_at_exit())
        return PyErr_NoMemory();
    PreparedReport *fresh =
        prepared_report_new(path, header, written, not_written, reports_sigterm);
    if (!fresh)
        return PyErr_NoMemory();
    set_prepared(fresh);
    if (monitor_has_started())
        probe_thread_start();
    for (int i = 0; i < HANDLER_COUNT; i++) {
        if (install_if_absent(&handlers[i]) < 0)
            return PyErr_SetFromErrno(PyExc_OSError);
    }
    Py_RETURN_NONE;
}

static PyObject *disarm(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    set_prepared(NULL);
    for (int i = 0; i < HANDLER_COUNT; i++) {
        if (catches_endings && !is_bad_access(handlers[i].number))
            continue;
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
        if (prepared || (catches_endings && !is_bad_access(handlers[i].number)))
            (void)install(&handlers[i]); /* the program's own call has succeeded either way */
    }
    return result;
}

/* add_signal_stack() -> whether this thread's stack overflow can now be reported */
static PyObject *add_signal_stack(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    return PyBool_FromLong(system_add_signal_stack());
}

void signals_note_gpu_in_use(void)
{
    if (prepared)
        probe_thread_start();
}

/* If one of these steps fails, a signal only ends the process as it would have. */
void signals_catch_endings(void)
{
    if (atomic_exchange(&catches_endings, true))
        return;
    probe_thread_start();
    (void)prepare_to_wait_at_exit();
    for (int i = 0; i < HANDLER_COUNT; i++) {
        if (!is_bad_access(handlers[i].number))
            (void)install_if_absent(&handlers[i]);
    }
}

void signals_release_endings(void)
{
    if (!atomic_exchange(&catches_endings, false) || prepared)
        return;
    for (int i = 0; i < HANDLER_COUNT; i++)
        (void)uninstall(&handlers[i]);
}

void signals_after_fork(void)
{
    is_reporting = catches_endings = false;
    set_prepared(NULL); /* it names the parent */
    probe_thread_after_fork();
}

PyMethodDef signals_methods[] = {
    {"add_signal_stack", add_signal_stack, METH_NOARGS, NULL},
    {"arm_signal_reports", arm, METH_VARARGS, NULL},
    {"call_and_rearm", call_and_rearm, METH_VARARGS, NULL},
    {"disarm_signal_reports", disarm, METH_NOARGS, NULL},
    {0},
};
