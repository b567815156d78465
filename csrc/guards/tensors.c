#include "tensors.h"
#include "arrays/array.h"
#include "gpu/wait.h"
#include "python/signal_hold.h"

/* What holds a temporary when it reaches a kernel. Any other owner adds to these, and the tests of
 * in-place ops pin them from both sides. */
enum {
    PYTHON_REFERENCES = 3, /* two tuples of arguments, and the C++ tensor */
    TENSOR_REFERENCES = 3, /* the caller's variable, the dispatcher's copy, and the Python object */
    STORAGE_REFERENCES = 2, /* the tensor, and the storage's Python object */
};

int tensor_view(PyObject *tensor, bool with_stream, View *view)
{
    int viewed = array_view_as_stored(tensor, with_stream, view);
    if (viewed)
        return viewed < 0 ? -1 : 0;
    /* The view outlives the adapter, as it borrows only the tensor's memory. */
    PyObject *array = CALL_PYTHON(links.adapt, tensor);
    viewed = array ? array_view(array, view) : -1;
    Py_XDECREF(array);
    if (!viewed)
        PyErr_SetString(PyExc_TypeError, "the adapter gave no array");
    return viewed > 0 ? 0 : -1;
}

bool tensor_is_unnamed(PyObject *tensor)
{
    return Py_REFCNT(tensor) <= PYTHON_REFERENCES;
}

int tensor_is_fresh(PyObject *tensor)
{
    if (!tensor_is_unnamed(tensor))
        return 0;
    long long count = 0;
    if (take_integer(CALL(links.use_count, tensor), &count) < 0)
        return -1;
    if (count != TENSOR_REFERENCES)
        return 0;
    PyObject *storage = CALL(links.storage, tensor);
    PyObject *address = storage ? CALL(links.storage_address, storage) : NULL;
    int result = take_integer(address ? CALL(links.storage_use_count, address) : NULL, &count);
    Py_XDECREF(address);
    Py_XDECREF(storage);
    return result < 0 ? -1 : count == STORAGE_REFERENCES;
}

PyFrameObject *functional_frame(void)
{
    return PyEval_GetGlobals() == links.functional_globals ? PyEval_GetFrame() : NULL;
}

/* Gives None if the calling function has no such variable. */
static PyObject *functional_variable(PyObject *name)
{
    PyFrameObject *frame = functional_frame();
    if (!frame)
        Py_RETURN_NONE;
    PyObject *variables = PyFrame_GetLocals(frame);
    PyObject *value = variables ? PyObject_GetItem(variables, name) : NULL;
    Py_XDECREF(variables);
    if (value || !PyErr_ExceptionMatches(PyExc_KeyError))
        return value;
    PyErr_Clear();
    Py_RETURN_NONE;
}

PyObject *shape_as_passed(PyObject *operand, PyObject *passed_as)
{
    if (passed_as == Py_None || (passed_as == Py_True && !tensor_is_unnamed(operand)))
        Py_RETURN_NONE;
    PyObject *passed =
        passed_as == Py_True ? CALL(links.view_base, operand) : functional_variable(passed_as);
    if (!passed)
        return NULL;
    bool is_tensor = PyObject_TypeCheck(passed, (PyTypeObject *)links.tensor_type);
    PyObject *shape = is_tensor ? CALL(links.size, passed) : Py_NewRef(Py_None);
    Py_DECREF(passed);
    return shape;
}

int stream_is_capturing(int device, CUstream stream)
{
    if (!stream)
        return 0; /* the default stream cannot be captured */
    bool is_capturing = false;
    Status status;
    Py_BEGIN_ALLOW_THREADS
    ContextScope scope;
    status = device_enter(&scope, device, 0);
    if (!status.code)
        status = device_is_capturing(stream, &is_capturing);
    status = device_leave(&scope, status);
    Py_END_ALLOW_THREADS
    return status.code ? raise_driver_error(status, device) : is_capturing;
}

/* Returns 1 for a tensor that is on a GPU, 0 for anything else, or -1. */
static int drain_if_on_gpu(PyObject *value)
{
    long long device = ON_HOST;
    if (PyObject_TypeCheck(value, (PyTypeObject *)links.tensor_type) &&
        take_integer(CALL(links.get_device, value), &device) < 0)
        return -1;
    if (device == ON_HOST)
        return 0;
    PyObject *ordinal = PyLong_FromLongLong(device);
    long long handle = 0;
    int result = take_integer(ordinal ? CALL(links.current_stream, ordinal) : NULL, &handle);
    Py_XDECREF(ordinal);
    CUstream stream = (CUstream)(uintptr_t)handle;
    if (!result)
        result = stream_is_capturing((int)device, stream);
    if (!result)
        result = wait_for_stream((int)device, stream, WAIT_FOREVER);
    return result < 0 ? -1 : 1;
}

int drain_stream_of(PyObject *const *values, Py_ssize_t count)
{
    int result = 0;
    for (Py_ssize_t i = 0; i < count && !result; i++)
        result = drain_if_on_gpu(values[i]);
    return result < 0 ? -1 : 0;
}
