/* Python runs handlers only on the thread that its runtime names as the main one, and has no public
 * way to hold them back. So for the length of a hold, the runtime names no thread. */
#define Py_BUILD_CORE_MODULE
#include "signal_hold.h"

#include <stdbool.h>

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"
#include <internal/pycore_runtime.h>
#pragma GCC diagnostic pop

/* The main thread during a hold, and otherwise 0. The GIL guards both. */
static unsigned long holder;
static bool is_catch_up_queued;

/* Writes only where it finds this thread's own id, so a Python with another layout is unharmed. */
static bool hold(void)
{
    unsigned long thread = PyThread_get_thread_ident();
    if (_PyRuntime.main_thread != thread)
        return false;
    _PyRuntime.main_thread = 0;
    holder = thread;
    return true;
}

static int catch_up(void *Py_UNUSED(argument))
{
    is_catch_up_queued = false;
    return PyErr_CheckSignals();
}

static void release(void)
{
    _PyRuntime.main_thread = holder;
    holder = 0;
    /* The interpreter may have dropped its note to look at a signal that came meanwhile. If the
     * queue is full, that signal is handled along with the next one. */
    if (!is_catch_up_queued)
        is_catch_up_queued = Py_AddPendingCall(catch_up, NULL) == 0;
}

PyObject *call_holding_signals(PyObject *function, PyObject *const *args, size_t count)
{
    bool is_held = hold();
    PyObject *result = PyObject_Vectorcall(function, args, count, NULL);
    if (is_held)
        release();
    return result;
}

int run_signal_handlers(void)
{
    bool was_held = holder == PyThread_get_thread_ident();
    if (was_held)
        release();
    int result = PyErr_CheckSignals();
    if (was_held)
        hold();
    return result;
}
