/* The signal handler. It takes no lock and allocates nothing, and each of its waits has a limit.
 * What cannot be done that way is left to others: CUDA and Python to the examiner, and files and
 * other threads' frames to the scribe. Afterwards the signal does what it would have done. */
#include "last_words.h"
#include "examiner.h"
#include "recorder/ring.h"
#include "scribe.h"
#include "os/system.h"

#include <errno.h>
#include <signal.h>
#include <sys/prctl.h>
#include <unistd.h>

enum { LONGEST_SPEECH_MS = 12000 }; /* more than all the limits of one handler together */

typedef struct {
    int number;
    bool installed;
    struct sigaction previous;
} Hook;

static Hook hooks[] = {
    {.number = SIGTERM}, {.number = SIGABRT}, {.number = SIGSEGV}, {.number = SIGBUS}};
enum { HOOK_COUNT = sizeof hooks / sizeof *hooks };

static _Atomic(Stationery *) stationery;
static atomic_bool speaking;

static bool is_bad_access(int number)
{
    return number == SIGSEGV || number == SIGBUS;
}

static void speak(int number, bool is_fatal)
{
    Facts facts = {.stationery = stationery, .signal = number};
    if (!facts.stationery)
        return;
    clock_gettime(CLOCK_REALTIME, &facts.time);
    prctl(PR_GET_NAME, facts.thread);
    facts.gpu = examiner_probe();
    bool is_dead = facts.gpu.state == GPU_DEAD;
    if (number == SIGTERM && !is_dead && !facts.stationery->is_rank)
        return;
    scribe_write(&facts);
    /* After a bad access the heap is suspect, and a GIL that this thread holds will never come. */
    if (is_dead && is_fatal && !is_bad_access(number) && Py_IsInitialized() && !PyGILState_Check())
        examiner_elaborate();
}

static bool take_the_floor(void)
{
    for (int waited = 0; waited < LONGEST_SPEECH_MS; waited++) {
        if (!atomic_exchange(&speaking, true))
            return true;
        system_sleep_ns(NS_PER_MS);
    }
    return false;
}

/* Another thread must not turn a death by signal into a clean exit while the handler is at work. */
static void wait_at_exit(void)
{
    if (take_the_floor())
        speaking = false;
}

static void die(const Hook *hook)
{
    sigset_t only;
    sigemptyset(&only);
    sigaddset(&only, hook->number);
    sigaction(hook->number, &hook->previous, NULL);
    (void)raise(hook->number);
    pthread_sigmask(SIG_UNBLOCK, &only, NULL);
}

static void handle(int number, siginfo_t *details, void *context)
{
    int saved_errno = errno;
    const Hook *hook = hooks;
    while (hook->number != number)
        hook++;
    struct sigaction previous = hook->previous;
    bool is_default = previous.sa_handler == SIG_DFL;
    bool has_floor = take_the_floor();
    if (has_floor)
        speak(number, is_default || number == SIGABRT);
    if (is_default)
        die(hook);
    if (has_floor)
        speaking = false;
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

static int install(Hook *hook)
{
    struct sigaction current;
    if (sigaction(hook->number, NULL, &current) < 0)
        return -1;
    hook->installed = current.sa_sigaction == handle;
    if (hook->installed || should_leave_alone(hook->number, &current))
        return 0;
    hook->previous = current;
    struct sigaction ours = current; /* so that SA_RESTART stays the program's choice */
    ours.sa_sigaction = handle;
    ours.sa_flags |= SA_SIGINFO | SA_ONSTACK;
    for (int i = 0; i < HOOK_COUNT; i++) {
        if (hooks[i].number != hook->number || !(current.sa_flags & SA_NODEFER))
            sigaddset(&ours.sa_mask, hooks[i].number);
    }
    hook->installed = sigaction(hook->number, &ours, NULL) == 0;
    return hook->installed ? 0 : -1;
}

/* A handler that has since been put in front of ours may call it, so ours then stays in that chain
 * and is not installed twice, which would make a loop. */
static int uninstall(Hook *hook)
{
    struct sigaction current;
    if (sigaction(hook->number, NULL, &current) < 0)
        return -1;
    if (current.sa_sigaction != handle)
        return 0;
    hook->installed = false;
    return sigaction(hook->number, &hook->previous, NULL);
}

static int install_if_absent(Hook *hook)
{
    struct sigaction current;
    if (sigaction(hook->number, NULL, &current) < 0)
        return -1;
    return hook->installed && current.sa_handler != SIG_DFL ? 0 : install(hook);
}

static void set_stationery(Stationery *fresh)
{
    Stationery *old = atomic_exchange(&stationery, fresh);
    if (!speaking) /* otherwise a handler may be reading it, and it is left */
        free(old);
}

/* arm_last_words(path, header, written, not_written, is_rank, elaborate): see Stationery. */
static PyObject *arm(PyObject *Py_UNUSED(module), PyObject *args)
{
    static bool waits_at_exit;
    const char *path = NULL;
    const char *header = NULL;
    const char *written = NULL;
    const char *not_written = NULL;
    int is_rank = 0;
    PyObject *elaborate = NULL;
    if (!PyArg_ParseTuple(args, "yyyypO", &path, &header, &written, &not_written, &is_rank,
                          &elaborate))
        return NULL;
    if (!waits_at_exit && atexit(wait_at_exit) != 0)
        return PyErr_NoMemory();
    waits_at_exit = true;
    Stationery *fresh = stationery_new(path, header, written, not_written, is_rank);
    if (!fresh)
        return PyErr_NoMemory();
    set_stationery(fresh);
    examiner_set_elaborator(elaborate);
    ring_on_add(examiner_start);
    for (int i = 0; i < HOOK_COUNT; i++) {
        if (install_if_absent(&hooks[i]) < 0)
            return PyErr_SetFromErrno(PyExc_OSError);
    }
    Py_RETURN_NONE;
}

static PyObject *disarm(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    set_stationery(NULL);
    ring_on_add(NULL);
    for (int i = 0; i < HOOK_COUNT; i++) {
        if (uninstall(&hooks[i]) < 0)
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
    for (int i = 0; i < HOOK_COUNT; i++) {
        if (hooks[i].number != changed)
            continue;
        hooks[i].installed = false;
        if (stationery)
            (void)install(&hooks[i]); /* the program's own call has succeeded either way */
    }
    return result;
}

static PyObject *start_examiner(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    if (stationery)
        examiner_start();
    Py_RETURN_NONE;
}

void last_words_after_fork(void)
{
    speaking = false;
    set_stationery(NULL); /* it names the parent */
    examiner_after_fork();
}

PyMethodDef last_words_methods[] = {
    {"arm_last_words", arm, METH_VARARGS, NULL},
    {"call_and_rearm", call_and_rearm, METH_VARARGS, NULL},
    {"disarm_last_words", disarm, METH_NOARGS, NULL},
    {"start_examiner", start_examiner, METH_NOARGS, NULL},
    {0},
};
