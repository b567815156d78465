#include "operands.h"
#include "checks/request.h"
#include "python/records.h"
#include "python/signal_hold.h"
#include "safe_copy.h"
#include "tensors.h"

static PyTypeObject *facts_type;

int operands_init(PyObject *module)
{
    facts_type = RECORD_TYPE(module, "OperandFacts", "subject", "sizes", "dim", "owner", "passed",
                             "expanded", "waited", "writes_fresh_tensor");
    return facts_type ? 0 : -1;
}

/* Whether an optimizer step is coming, which will stop a failure in time. Returns 1, 0 or -1. */
static int is_training(void)
{
    int result = PyObject_IsTrue(links.optimizers);
    if (result <= 0)
        return result;
    result = take_truth(PyObject_CallNoArgs(links.thread_trains));
    if (result > 0)
        result = take_truth(PyObject_CallNoArgs(links.is_grad_enabled));
    if (result)
        return result;
    long long task = 0;
    return take_integer(PyObject_CallNoArgs(links.backward_task), &task) < 0 ? -1 : task != -1;
}

/* Whether autograd is about to save this kernel's operands. Returns 1, 0 or -1. */
static int is_about_to_be_saved(const Call *call)
{
    int result = 0;
    if (!call->kernel->is_at_autograd)
        return 0;
    for (Py_ssize_t i = 0; !result && i < PyTuple_GET_SIZE(call->kernel->names); i++) {
        if (PyObject_TypeCheck(call->values[i], (PyTypeObject *)links.tensor_type))
            result = take_truth(CALL(links.requires_grad, call->values[i]));
    }
    return result;
}

/* Whether a backward, if there is one, will get the substitute too. Returns 1, 0 or -1. */
static int reaches_backward(const Call *call, const Demand *demand)
{
    const GuardKernel *kernel = call->kernel;
    int result = take_truth(PyObject_CallNoArgs(links.is_inference_mode));
    if (result || !kernel->is_at_autograd || call->is_saved_above)
        return result;
    /* Forward-mode AD is off just inside an autograd.Function,
     * such as a compiled one, which saves what it likes. */
    result = take_truth(PyObject_CallNoArgs(links.has_forward_ad));
    if (result <= 0)
        return result;
    /* Autograd refuses to save an inference tensor, and a copy would hide that. */
    result = take_truth(CALL(links.is_inference, call->values[demand->operand]));
    if (result > 0)
        result = is_about_to_be_saved(call);
    return result < 0 ? -1 : !result;
}

/* Whether running the op on a substitute harms nothing but its result. Returns 1, 0 or -1. */
static int may_substitute(const Call *call, const Demand *demand, bool is_capturing)
{
    const GuardKernel *kernel = call->kernel;
    if (demand->substitute == Py_None || (kernel->written && !call->writes_fresh_tensor))
        return 0;
    int result = kernel->substitutes_at_autograd ? reaches_backward(call, demand) : 1;
    if (result || !is_capturing)
        return result;
    return take_truth(call_holding_signals(links.keep_from_backward, NULL, 0));
}

/* The spec holds no tensor, as it lasts until the verdict is collected. */
static PyObject *make_spec(const Call *call, const Demand *demand, PyObject *expanded, bool waits)
{
    PyObject *dim = PyLong_FromLong(demand->dim);
    PyObject *owner = dim ? PyLong_FromVoidPtr(call->values[demand->source]) : NULL;
    PyObject *facts = owner ? PyStructSequence_New(facts_type) : NULL;
    PyObject *spec = NULL;
    if (facts) {
        PyObject *fields[] = {demand->subject,
                              demand->sizes,
                              dim,
                              owner,
                              demand->passed,
                              expanded,
                              waits ? Py_True : Py_False,
                              call->writes_fresh_tensor ? Py_True : Py_False};
        for (size_t i = 0; i < sizeof fields / sizeof(PyObject *); i++)
            PyStructSequence_SET_ITEM(facts, i, Py_NewRef(fields[i]));
        spec = spec_make(demand->kinds,
                         ARGUMENTS(demand->low, demand->high, demand->exempt, call->kernel->op,
                                   links.word, Py_None, Py_None, facts));
    }
    Py_XDECREF(dim);
    Py_XDECREF(owner);
    Py_XDECREF(facts);
    return spec;
}

/* Gives the op `safe` in the operand's place. It takes over that reference, which may be NULL. */
static int replace(Call *call, const Demand *demand, PyObject *safe)
{
    PyObject *argument = call->values[demand->operand];
    PyObject **replacement = &call->replacements[demand->operand];
    int is_saved = safe ? is_about_to_be_saved(call) : -1;
    if (is_saved)
        Py_XSETREF(safe, is_saved > 0 ? with_version_of(argument, safe) : NULL);
    if (!safe)
        return -1;
    if (demand->item == NOWHERE) {
        Py_XSETREF(*replacement, safe);
        return 0;
    }
    if (!*replacement)
        *replacement = PySequence_List(argument);
    if (*replacement)
        return PyList_SetItem(*replacement, demand->item, safe);
    Py_DECREF(safe);
    return -1;
}

static PyObject *check_and_copy(Call *call, const Demand *demand, Check *check, PyObject **spec)
{
    SafeCopy copy;
    View target;
    PyObject *result = NULL;
    if (safe_copy_start(&copy, demand->values, &check->view) == 0 &&
        tensor_view(copy.tensor, false, &target) == 0)
        *spec = make_spec(call, demand, copy.expanded, false);
    if (*spec) {
        check->spec = (CheckSpec *)*spec;
        result = check_run(check, &target, demand->substitute);
    }
    if (result && replace(call, demand, safe_copy_finish(&copy, demand->values)) < 0)
        Py_CLEAR(result);
    safe_copy_clear(&copy);
    return result;
}

static PyObject *check_and_remake(Call *call, const Demand *demand, Check *check)
{
    /* Any number tells the check that its bad values are being replaced. */
    PyObject *result = check_run(check, NULL, Py_False);
    if (result && replace(call, demand, call_holding_signals(demand->substitute, NULL, 0)) < 0)
        Py_CLEAR(result);
    return result;
}

PyObject *operand_check(Call *call, const Demand *demand, bool may_defer, PyObject **spec)
{
    Check check;
    const View *view = &check.view;
    check.array = demand->values;
    if (tensor_view(demand->values, true, &check.view) < 0)
        return NULL;
    bool is_on_host = view->device == ON_HOST;
    if (!view->count || (is_on_host && !call->kernel->reads_host))
        Py_RETURN_NONE;
    /* A copy that is still in the stream may be writing it. The op waits there too, to upload it.
     */
    if (is_on_host && call_drain_stream(call) < 0)
        return NULL;

    int is_capturing = is_on_host ? 0 : stream_is_capturing(view->device, view->stream);
    int substitutes = is_capturing;
    if (!substitutes && may_defer && !is_on_host)
        substitutes = is_training();
    if (substitutes > 0)
        substitutes = may_substitute(call, demand, is_capturing > 0);
    if (substitutes < 0)
        return NULL;
    check.defer = substitutes;
    if (substitutes && !PyCallable_Check(demand->substitute))
        return check_and_copy(call, demand, &check, spec);
    *spec = make_spec(call, demand, Py_None, !substitutes && !is_capturing);
    if (!*spec)
        return NULL;
    check.spec = (CheckSpec *)*spec;
    return substitutes ? check_and_remake(call, demand, &check) : check_run(&check, NULL, Py_None);
}
