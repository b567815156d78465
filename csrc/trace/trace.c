#include "trace.h"
#include "checks/slots.h"
#include "observer.h"
#include "plans.h"
#include "surveys.h"

/* judge(occasion) reads the ops, and puts any failure in _core.failed. */
static PyObject *judge;
static atomic_bool has_asked;

static int call_judge(const char *occasion)
{
    PyObject *result = PyObject_CallFunction(judge, "s", occasion);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

static int between_bytecodes(void *Py_UNUSED(nothing))
{
    has_asked = false;
    /* A debugger must not step into this. And under a trace or profile function, Python 3.11 spins
     * for ever if a second pending call is added during the first. */
    PyThreadState *thread = PyThreadState_Get();
    PyThreadState_EnterTracing(thread);
    int result = call_judge("between lines");
    PyThreadState_LeaveTracing(thread);
    return result;
}

/* The main thread answers as it would a signal. While that is busy, the monitor's thread does. */
static void ask_main_thread(void)
{
    if (!atomic_exchange(&has_asked, true) && Py_IsInitialized() &&
        Py_AddPendingCall(between_bytecodes, NULL) < 0)
        has_asked = false;
}

static int collect(void)
{
    if (sticky_error_seen && (ops_have_news() || ops_are_all_wanted()))
        return call_judge("wait"); /* no later op will remove a NaN */
    return ops_have_news() || surveys_trouble ? call_judge("collect") : 0;
}

static int wait_and_judge(int64_t deadline_ns)
{
    int done = surveys_wait(deadline_ns);
    if (done == 0 || !(ops_have_news() || ops_are_all_wanted() || surveys_trouble))
        return done;
    if (done > 0)
        return call_judge("wait") < 0 ? -1 : 1;
    if (PyErr_ExceptionMatches(PyExc_Exception)) {
        /* The GPU has died, perhaps of a NaN that was surveyed before. */
        PyObject *type = NULL, *error = NULL, *traceback = NULL;
        PyErr_Fetch(&type, &error, &traceback);
        if (call_judge("wait") < 0)
            PyErr_WriteUnraisable(judge);
        PyErr_Restore(type, error, traceback);
    }
    return -1;
}

/* start_trace(judge, module_call_code). The code must be kept alive. */
static PyObject *start_trace(PyObject *Py_UNUSED(module), PyObject *args)
{
    static const OtherChecks checks = {wait_and_judge, collect, ops_have_news};
    PyObject *function = NULL, *code = NULL;
    if (!PyArg_ParseTuple(args, "OO!", &function, &PyCode_Type, &code))
        return NULL;
    Py_XSETREF(judge, Py_NewRef(function));
    module_call_code = code;
    other_checks = &checks;
    if (!abi_observe(&op_observer))
        return PyErr_Format(PyExc_RuntimeError, "the trace has not been set up");
    Py_RETURN_NONE;
}

/* The ops so far are still judged. */
static PyObject *stop_trace(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    abi_observe(NULL);
    loss_is_scaled = has_met_capture = false;
    Py_RETURN_NONE;
}

/* pause_trace(bool) -> whether this thread was paused */
static PyObject *pause_trace(PyObject *Py_UNUSED(module), PyObject *wanted)
{
    bool was_paused = observer_is_paused;
    observer_is_paused = wanted == Py_True;
    return PyBool_FromLong(was_paused);
}

static PyObject *note_scaled_loss(PyObject *Py_UNUSED(module), PyObject *is_scaled)
{
    loss_is_scaled = is_scaled == Py_True;
    Py_RETURN_NONE;
}

static PyObject *trace_has_met_capture(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    return PyBool_FromLong(has_met_capture);
}

static PyObject *take_trace_trouble(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    return PyLong_FromLong(atomic_exchange(&surveys_trouble, 0));
}

static PyObject *ask_for_judge(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    if (judge)
        ask_main_thread();
    Py_RETURN_NONE;
}

/* trace_tensors(name, [the address of each one's TensorImpl]): as if an op had read them. */
static PyObject *trace_tensors(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *name = NULL;
    PyObject *list = NULL;
    if (!PyArg_ParseTuple(args, "sO!", &name, &PyList_Type, &list))
        return NULL;
    if (!judge)
        return PyErr_Format(PyExc_RuntimeError, "the trace has not been started");
    Operands operands = {0};
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(list); i++) {
        const void *tensor = PyLong_AsVoidPtr(PyList_GET_ITEM(list, i));
        if (!tensor) {
            free(operands.items);
            return PyErr_Occurred() ? NULL : PyErr_Format(PyExc_ValueError, "a null tensor");
        }
        operands_add_tensor(&operands, tensor, 0, (int)i);
    }
    bool is_queued = false;
    Py_BEGIN_ALLOW_THREADS
    is_queued = observer_look_at(name, operands);
    Py_END_ALLOW_THREADS
    return is_queued ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

int trace_init(PyObject *module)
{
    static PyMethodDef methods[] = {
        {"ask_for_judge", ask_for_judge, METH_NOARGS, NULL},
        {"next_traced_op", ops_next, METH_O, NULL},
        {"note_scaled_loss", note_scaled_loss, METH_O, NULL},
        {"pause_trace", pause_trace, METH_O, NULL},
        {"plan_traced_op", plans_add, METH_VARARGS, NULL},
        {"set_up_trace", abi_set_up, METH_VARARGS, NULL},
        {"start_trace", start_trace, METH_VARARGS, NULL},
        {"stop_trace", stop_trace, METH_NOARGS, NULL},
        {"take_trace_trouble", take_trace_trouble, METH_NOARGS, NULL},
        {"trace_has_met_capture", trace_has_met_capture, METH_NOARGS, NULL},
        {"trace_storage", ops_trace_storage, METH_VARARGS, NULL},
        {"trace_tensors", trace_tensors, METH_VARARGS, NULL},
        {"traced_stack", ops_stack, METH_O, NULL},
        {0},
    };
    observer_on_news = ask_main_thread;
    return ops_init(module) < 0 ? -1 : PyModule_AddFunctions(module, methods);
}

void trace_after_fork(void)
{
    surveys_after_fork();
    ops_after_fork();
    has_asked = false;
}
