#include "guard.h"
#include "arguments.h"
#include "checks/request.h"
#include "demands.h"
#include "gpu/wait.h"
#include "operands.h"
#include "python/signal_hold.h"
#include "tensors.h"

/* By then, passing through has cost about as much as removing and restoring the overrides would. */
enum { IDLE_CALLS_BEFORE_REMOVAL = 1000 };

static bool is_on, may_defer;
static unsigned idle_calls;
static PyObject *is_armed_name;

typedef struct {
    bool is_inside;      /* a checked op, whose inner ops need no second check */
    bool is_saved_above; /* autograd has met the operands in a form that could not be replaced */
    bool is_interrupted; /* the exception that is set came from a signal handler */
    const Call *call;
} Thread;

static _Thread_local Thread thread;

/* Raises an exception that Python has returned, so that no frame of ours is in its traceback. */
static int raise_returned(PyObject *error)
{
    PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_DECREF(error);
    return -1;
}

/* Lets Python judge the exception that stopped a check. It gives one to raise, None to go on
 * unchecked, or a function to call if the op then succeeds, which shows that the fault was ours. */
static int triage(const Call *call, PyObject **after_success)
{
    if (thread.is_interrupted)
        return -1;
    PyObject *error = take_exception();
    PyObject *answer = CALL_PYTHON(links.triage, call->kernel->op, error);
    Py_DECREF(error);
    if (!answer || PyExceptionInstance_Check(answer))
        return answer ? raise_returned(answer) : -1;
    if (answer == Py_None)
        Py_DECREF(answer);
    else
        Py_XSETREF(*after_success, answer);
    return 0;
}

/* Whether a check's result needs nothing of Python. Returns 1, 0 or -1. */
static int is_plain_pass(PyObject *result)
{
    if (PyList_GET_SIZE(links.failed) || (result != Py_None && !PyLong_Check(result)))
        return 0;
    if (result == Py_None)
        return 1;
    return PyLong_AsLong(result) == QUEUED
               ? take_truth(PyObject_GetAttr(links.deferral, is_armed_name))
               : 0;
}

/* What a rehearsal of the op needs of each demand. */
static PyObject *describe_demands(const Call *call)
{
    PyObject *demands = PyTuple_New(call->demand_count);
    for (int i = 0; demands && i < call->demand_count; i++) {
        const Demand *demand = &call->demands[i];
        PyObject *each = Py_BuildValue("(iiOO)", demand->operand, demand->item, demand->values,
                                       demand->substitute);
        if (each)
            PyTuple_SET_ITEM(demands, i, each);
        else
            Py_CLEAR(demands);
    }
    return demands;
}

static int conclude(const Call *call, const Demand *demand, PyObject *result, PyObject *spec)
{
    int is_plain = is_plain_pass(result);
    if (is_plain)
        return is_plain < 0 ? -1 : 0;
    PyObject *arguments = call_arguments(call);
    PyObject *demands = arguments ? describe_demands(call) : NULL;
    PyObject *error = demands ? CALL_PYTHON(links.conclude, call->kernel->override, result, spec,
                                            demand->values, call->keys, arguments, demands)
                              : NULL;
    Py_XDECREF(arguments);
    Py_XDECREF(demands);
    if (error && PyExceptionInstance_Check(error))
        return raise_returned(error);
    Py_XDECREF(error);
    return error ? 0 : -1;
}

static int gather(Call *call)
{
    /* Only the first argument: how many references hold an out= argument is not known. */
    int is_fresh = call->kernel->written == 1 ? tensor_is_fresh(call->values[0]) : 0;
    call->writes_fresh_tensor = is_fresh > 0;
    if (is_fresh < 0 || demands_gather(call) < 0)
        return -1;
    return call->must_drain ? call_drain_stream(call) : 0;
}

/* Judges a rule's exception. A rule changes nothing, so an error of its own comes again. One that
 * does not was thrown into this thread by another, and belongs to the program. */
static int triage_rule(Call *call, PyObject **after_success)
{
    PyObject *error = take_exception();
    restore_exception(Py_NewRef(error));
    int result = triage(call, after_success);
    demands_clear(call);
    if (!result && *after_success) {
        if (gather(call) == 0)
            return restore_exception(error);
        result = triage(call, after_success);
    }
    Py_DECREF(error);
    return result;
}

/* Returns whether the op has demands and all were checked, or -1 with the exception to raise. */
static int check_all(Call *call, PyObject **after_success)
{
    if (gather(call) < 0)
        return triage_rule(call, after_success);
    bool is_checked = call->demand_count > 0;
    thread.call = call;
    for (int i = 0; i < call->demand_count; i++) {
        PyObject *spec = NULL;
        PyObject *result = operand_check(call, &call->demands[i], may_defer, &spec);
        int status = !result ? triage(call, after_success)
                     : spec  ? conclude(call, &call->demands[i], result, spec)
                             : 0;
        is_checked &= result != NULL;
        Py_XDECREF(result);
        Py_XDECREF(spec);
        if (status < 0)
            return -1;
    }
    return is_checked;
}

/* Keeps __torch_function__ from seeing, or answering for, what the checks do with the operands. */
static int check_unobserved(Call *call, PyObject **after_success)
{
    PyObject *block = PyObject_CallNoArgs(links.no_torch_function);
    if (!block || take_truth(CALL(links.disable_torch_function, block)) < 0) {
        Py_XDECREF(block);
        return -1;
    }
    int result = check_all(call, after_success);
    PyObject *error = result < 0 ? take_exception() : NULL;
    if (take_truth(CALL(links.restore_torch_function, block, Py_None, Py_None, Py_None)) < 0)
        result = -1;
    Py_DECREF(block);
    return error ? restore_exception(error) : result;
}

static int during_long_wait(double seconds)
{
    PyObject *waited = PyFloat_FromDouble(seconds);
    PyObject *op = thread.call ? thread.call->kernel->op : Py_None;
    int result = take_truth(waited ? CALL_PYTHON(links.while_waiting, op, waited) : NULL);
    Py_XDECREF(waited);
    thread.is_interrupted = result < 0;
    return result < 0 ? -1 : 0;
}

static PyObject *check_and_run(GuardKernel *kernel, Arguments given)
{
    Call call;
    int places[MOST_VALUES];
    call.kernel = kernel;
    call.is_saved_above = thread.is_saved_above;
    call.must_drain = false;
    call.demand_count = 0;
    if (arguments_bind(&call, given, places) < 0)
        return NULL;

    PyObject *after_success = NULL;
    const Thread outer = thread;
    thread = (Thread){.is_inside = true, .is_saved_above = outer.is_saved_above};
    LongWait outer_wait = wait_leave_signals_to(during_long_wait);
    int is_checked = check_unobserved(&call, &after_success);
    wait_leave_signals_to(outer_wait);
    demands_clear(&call);
    /* If this op went unchecked, the ops that it calls have rules of their own. */
    thread.is_inside = is_checked;
    PyObject *result = is_checked < 0 ? NULL : call_beneath_with_replacements(&call, given, places);
    thread = outer;

    if (result && after_success && take_truth(call_holding_signals(after_success, NULL, 0)) < 0)
        Py_CLEAR(result);
    Py_XDECREF(after_success);
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(kernel->names); i++)
        Py_XDECREF(call.replacements[i]);
    return result;
}

/* Above autograd, any other key means a dispatch mode, a transform, or a fake or wrapper tensor.
 * Real values, if there are any, are then checked when they reach the CUDA key. */
static int has_only_plain_keys(PyObject *keys)
{
    PyObject *bits = CALL(links.key_bits, keys);
    unsigned long long present = bits ? PyLong_AsUnsignedLongLong(bits) : 0;
    Py_XDECREF(bits);
    if (PyErr_Occurred())
        return -1;
    return !(present & ~PyLong_AsUnsignedLongLongMask(links.plain_key_bits));
}

static int remove_idle_overrides(void *Py_UNUSED(argument))
{
    return take_truth(call_holding_signals(links.when_idle, NULL, 0)) < 0 ? -1 : 0;
}

static PyObject *run(GuardKernel *kernel, Arguments given)
{
    /* Removal is left to the program's next line, outside any op. A full queue puts it off. */
    if (!is_on && ++idle_calls == IDLE_CALLS_BEFORE_REMOVAL &&
        Py_AddPendingCall(remove_idle_overrides, NULL) < 0)
        idle_calls = 0;
    if (!is_on || thread.is_inside)
        return call_beneath(kernel, given);
    int is_plain = kernel->is_at_autograd ? has_only_plain_keys(*given.items) : 1;
    if (is_plain)
        return is_plain < 0 ? NULL : check_and_run(kernel, given);
    bool was_saved = thread.is_saved_above;
    thread.is_saved_above = true;
    PyObject *result = call_beneath(kernel, given);
    thread.is_saved_above = was_saved;
    return result;
}

PyObject *guard_call(PyObject *self, PyObject *const *args, size_t count_and_flag,
                     PyObject *keywords)
{
    Arguments given = {args, (size_t)PyVectorcall_NARGS(count_and_flag), keywords};
    return arguments_complete((GuardKernel *)self, given, run);
}

/* set_guards(on, defer) */
static PyObject *set_guards(PyObject *Py_UNUSED(module), PyObject *args)
{
    int on = 0;
    int defer = 0;
    if (!PyArg_ParseTuple(args, "pp", &on, &defer))
        return NULL;
    is_on = on;
    may_defer = defer;
    idle_calls = 0;
    Py_RETURN_NONE;
}

static PyObject *link_guards(PyObject *Py_UNUSED(module), PyObject *source)
{
    return links_read(source) < 0 ? NULL : Py_NewRef(Py_None);
}

/* Runs the handlers as if no guard were under way, so that their own ops are guarded. */
static PyObject *handle_signals(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    const Thread outer = thread;
    LongWait outer_wait = wait_leave_signals_to(NULL);
    thread = (Thread){0};
    int result = run_signal_handlers();
    thread = outer;
    wait_leave_signals_to(outer_wait);
    return result < 0 ? NULL : Py_NewRef(Py_None);
}

/* For testing the hold on Pythons that have no PyTorch. */
static PyObject *call_held(PyObject *Py_UNUSED(module), PyObject *function)
{
    return call_holding_signals(function, NULL, 0);
}

static PyObject *drain_stream(PyObject *Py_UNUSED(module), PyObject *tensor)
{
    return drain_stream_of(&tensor, 1) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *is_called_by_functional(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    return PyBool_FromLong(functional_frame() != NULL);
}

int guard_init(PyObject *module)
{
    is_armed_name = PyUnicode_InternFromString("is_armed");
    return is_armed_name ? operands_init(module) : -1;
}

PyMethodDef guard_methods[] = {
    {"set_guards", set_guards, METH_VARARGS, NULL},
    {"link_guards", link_guards, METH_O, NULL},
    {"handle_signals", handle_signals, METH_NOARGS, NULL},
    {"call_holding_signals", call_held, METH_O, NULL},
    {"drain_stream", drain_stream, METH_O, NULL},
    {"is_called_by_functional", is_called_by_functional, METH_NOARGS, NULL},
    {0},
};
