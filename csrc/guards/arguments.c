#include "arguments.h"
#include "python/signal_hold.h"

static size_t count_of(Arguments given)
{
    return given.positional + (given.keywords ? (size_t)PyTuple_GET_SIZE(given.keywords) : 0);
}

/* Calls a method of the kernel's owner in Python. */
static PyObject *ask_override(const GuardKernel *kernel, const char *name, PyObject *argument)
{
    PyObject *method = PyObject_GetAttrString(kernel->override, name);
    PyObject *answer = method ? CALL_PYTHON(method, argument) : NULL;
    Py_XDECREF(method);
    return answer;
}

static PyObject *call_beneath_once(const GuardKernel *kernel, Arguments given)
{
    PyObject *original = Py_NewRef(kernel->original);
    PyObject *result = PyObject_Vectorcall(original, given.items, given.positional, given.keywords);
    Py_DECREF(original);
    return result;
}

PyObject *call_beneath(const GuardKernel *kernel, Arguments given)
{
    PyObject *result = call_beneath_once(kernel, given);
    if (result || !PyErr_ExceptionMatches(PyExc_RuntimeError))
        return result;
    PyObject *error = take_exception();
    int has_recovered = take_truth(ask_override(kernel, "recover", error));
    if (!has_recovered) {
        restore_exception(error);
        return NULL;
    }
    Py_DECREF(error);
    return has_recovered < 0 ? NULL : call_beneath_once(kernel, given);
}

int arguments_bind(Call *call, Arguments given, int *places)
{
    const GuardKernel *kernel = call->kernel;
    Py_ssize_t names = PyTuple_GET_SIZE(kernel->names);
    Py_ssize_t positional = (Py_ssize_t)given.positional - 1;
    Py_ssize_t keywords = given.keywords ? PyTuple_GET_SIZE(given.keywords) : 0;
    if (positional + keywords > names) {
        PyErr_SetString(PyExc_TypeError, "the op does not take so many arguments");
        return -1;
    }
    call->keys = given.items[0];
    for (int i = 0; i < PyTuple_GET_SIZE(kernel->defaults); i++) {
        places[i] = i < positional ? i + 1 : NOWHERE;
        call->values[i] =
            i < positional ? given.items[i + 1] : PyTuple_GET_ITEM(kernel->defaults, i);
        call->replacements[i] = NULL;
    }
    for (Py_ssize_t i = 0; i < keywords; i++) {
        Py_ssize_t name = PySequence_Index(kernel->names, PyTuple_GET_ITEM(given.keywords, i));
        if (name < 0)
            return -1;
        places[name] = (int)(1 + positional + i);
        call->values[name] = given.items[places[name]];
    }
    return 0;
}

PyObject *call_beneath_with_replacements(const Call *call, Arguments given, const int *places)
{
    PyObject *items[MOST_VALUES + 1];
    memcpy((void *)items, (const void *)given.items, count_of(given) * sizeof(PyObject *));
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(call->kernel->names); i++) {
        if (call->replacements[i] && places[i] != NOWHERE)
            items[places[i]] = call->replacements[i];
    }
    given.items = items;
    return call_beneath(call->kernel, given);
}

/* C++ can pass a number where the op takes a tensor, and refuses that number on the way back. */
static bool has_number_for_tensor(const GuardKernel *kernel, Arguments given)
{
    for (size_t i = 1; i < given.positional && i <= MOST_VALUES; i++) {
        PyObject *item = given.items[i];
        if (kernel->tensors >> (i - 1) & 1 &&
            !PyObject_TypeCheck(item, (PyTypeObject *)links.tensor_type) && PyNumber_Check(item))
            return true;
    }
    return false;
}

static PyObject *run_rewrapped(GuardKernel *kernel, Arguments given, Runner run)
{
    Py_ssize_t count = (Py_ssize_t)count_of(given);
    PyObject *items = PyList_New(count);
    for (Py_ssize_t i = 0; items && i < count; i++)
        PyList_SET_ITEM(items, i, Py_NewRef(given.items[i]));
    PyObject *result = NULL;
    if (items && take_truth(ask_override(kernel, "rewrap", items)) >= 0) {
        given.items = PySequence_Fast_ITEMS(items);
        result = run(kernel, given);
    }
    Py_XDECREF(items);
    return result;
}

PyObject *arguments_complete(GuardKernel *kernel, Arguments given, Runner run)
{
    PyObject *items[MOST_VALUES + 1];
    if (!given.positional || !Py_IS_TYPE(given.items[0], Py_TYPE(kernel->keys))) {
        if (count_of(given) > MOST_VALUES)
            return PyErr_Format(PyExc_TypeError, "no guarded op has so many arguments");
        items[0] = kernel->keys;
        for (size_t i = 0; i < count_of(given); i++)
            items[i + 1] = given.items[i];
        given = (Arguments){items, given.positional + 1, given.keywords};
    }
    return has_number_for_tensor(kernel, given) ? run_rewrapped(kernel, given, run)
                                                : run(kernel, given);
}
