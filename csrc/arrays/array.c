#include "array.h"
#include "from_dlpack.h"
#include "from_numpy.h"
#include "gpu/device.h"
#include "os/system.h"
#include "python/records.h"

typedef struct {
    PyObject_HEAD
    PyObject *owner;
    View view;
} Array;

static PyTypeObject array_type;
static PyTypeObject *description_type;

/* torch.Tensor and Parameter, once Python has met one. Subclasses may have no memory behind them.
 */
static PyObject *plain_types;
static const DLPackExchangeAPI *plain_api;
static PyObject *is_neg_name, *storage_offset_name;

/* Tensor.is_neg() drops the GIL, and PyTorch aborts if Python ends a daemon thread there. So at
 * exit a slower function that holds the GIL takes over, and calls under way are waited for. */
static PyObject *is_neg_at_exit;
static int is_neg_calls;
enum { EXIT_WAIT_MS = 1000 };

static PyObject *call_is_neg(PyObject *tensor)
{
    if (is_neg_at_exit)
        return PyObject_CallOneArg(is_neg_at_exit, tensor);
    is_neg_calls++;
    PyObject *negated = PyObject_CallMethodNoArgs(tensor, is_neg_name);
    is_neg_calls--;
    return negated;
}

static PyObject *replace_is_neg(PyObject *Py_UNUSED(module), PyObject *function)
{
    Py_XSETREF(is_neg_at_exit, Py_NewRef(function));
    for (int waited = 0; is_neg_calls && waited < EXIT_WAIT_MS; waited++) {
        Py_BEGIN_ALLOW_THREADS
        system_sleep_ns(NS_PER_MS);
        Py_END_ALLOW_THREADS
    }
    Py_RETURN_NONE;
}

static bool is_plain_tensor(PyObject *object)
{
    for (Py_ssize_t i = 0; plain_types && i < PyTuple_GET_SIZE(plain_types); i++) {
        if ((PyObject *)Py_TYPE(object) == PyTuple_GET_ITEM(plain_types, i))
            return true;
    }
    return false;
}

/* A view of storage that has been freed is exported as null plus its offset. The driver catches
 * that for a GPU; on the host, only a low address can be one. Returns 1, 0 or -1. */
static int has_storage(PyObject *tensor, const View *view)
{
    if (view->device != ON_HOST || view->data >> 40 || !view->count)
        return 1;
    PyObject *offset = PyObject_CallMethodNoArgs(tensor, storage_offset_name);
    if (!offset)
        return -1;
    u64 elements = PyLong_AsUnsignedLongLong(offset);
    Py_DECREF(offset);
    return PyErr_Occurred() ? -1 : view->data != elements * (u64)view->dtype->bytes;
}

int array_view_as_stored(PyObject *tensor, bool with_stream, View *view)
{
    if (!plain_types)
        return 0;
    if (exchange_view(plain_api, tensor, with_stream, view) == 0)
        return 1;
    if (!PyErr_ExceptionMatches(PyExc_Exception))
        return -1;
    /* Sparse, meta and the like: Python can tell which, and say so. */
    PyErr_Clear();
    return 0;
}

int array_view_plain(PyObject *tensor, View *view)
{
    int viewed = is_plain_tensor(tensor) ? array_view_as_stored(tensor, false, view) : 0;
    return viewed > 0 ? has_storage(tensor, view) : viewed;
}

static int plain_tensor_view(PyObject *tensor, View *view)
{
    /* The export ignores the negative bit, so the memory would have the wrong sign. */
    PyObject *negated = call_is_neg(tensor);
    if (!negated)
        return -1;
    bool as_stored = negated == Py_False;
    Py_DECREF(negated);
    int viewed = as_stored ? array_view_as_stored(tensor, true, view) : 0;
    return viewed > 0 ? has_storage(tensor, view) : viewed;
}

int array_view(PyObject *object, View *view)
{
    if (is_plain_tensor(object))
        return plain_tensor_view(object, view);
    if (ndarray_check(object))
        return ndarray_view(object, view) < 0 ? -1 : 1;
    if (!Py_IS_TYPE(object, &array_type))
        return 0;
    *view = ((Array *)object)->view;
    return 1;
}

bool array_must_be_kept(PyObject *object)
{
    return Py_IS_TYPE(object, &array_type);
}

static PyObject *new_array(PyObject *owner, const View *view)
{
    Array *array = PyObject_New(Array, &array_type);
    if (array) {
        array->owner = Py_NewRef(owner);
        array->view = *view;
    }
    return (PyObject *)array;
}

static void array_dealloc(PyObject *self)
{
    Py_DECREF(((Array *)self)->owner);
    PyObject_Free(self);
}

static PyObject *array_describe(PyObject *self, PyObject *Py_UNUSED(args))
{
    const View *view = &((Array *)self)->view;
    PyObject *shape = sizes_to_python(view->shape, view->rank);
    PyObject *strides = shape ? sizes_to_python(view->strides, view->rank) : NULL;
    PyObject *facts = strides
                          ? record_new(description_type, "sOOKKi", view->dtype->name, shape,
                                       strides, view->data - view->start, view->span, view->device)
                          : NULL;
    Py_XDECREF(shape);
    Py_XDECREF(strides);
    return facts;
}

static PyTypeObject array_type = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0).tp_name = "cudadbg._core.Array",
    .tp_basicsize = sizeof(Array),
    .tp_dealloc = array_dealloc,
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .tp_methods = (PyMethodDef[]){{"describe", array_describe, METH_NOARGS, NULL}, {0}},
};

static PyObject *enable_numpy(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    return ndarray_enable() < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *enable_tensors(PyObject *Py_UNUSED(module), PyObject *types)
{
    if (PyTuple_GET_SIZE(types) == 0) {
        Py_CLEAR(plain_types);
        Py_RETURN_NONE;
    }
    const DLPackExchangeAPI *api = exchange_api_of(PyTuple_GET_ITEM(types, 0));
    if (!api)
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    plain_api = api;
    Py_XSETREF(plain_types, Py_NewRef(types));
    Py_RETURN_NONE;
}

static PyObject *from_exchange(PyObject *Py_UNUSED(module), PyObject *object)
{
    const DLPackExchangeAPI *api = exchange_api_of((PyObject *)Py_TYPE(object));
    if (!api)
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    View view;
    return exchange_view(api, object, true, &view) < 0 ? NULL : new_array(object, &view);
}

static PyObject *from_capsule(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *capsule = NULL;
    unsigned long long stream = 0;
    if (!PyArg_ParseTuple(args, "OK", &capsule, &stream))
        return NULL;
    View view;
    if (capsule_view(capsule, (CUstream)(uintptr_t)stream, &view) < 0)
        return NULL;
    return new_array(capsule, &view);
}

static int read_sizes(PyObject *tuple, int count, i64 *sizes)
{
    if (!PyTuple_Check(tuple) || PyTuple_GET_SIZE(tuple) != count)
        return refuse("strides", "%.100R", tuple);
    for (int i = 0; i < count; i++) {
        int overflow = 0;
        sizes[i] = PyLong_AsLongLongAndOverflow(PyTuple_GET_ITEM(tuple, i), &overflow);
        if (overflow)
            return refuse("too_large", "");
        if (sizes[i] == -1 && PyErr_Occurred())
            return -1;
    }
    return 0;
}

/* __cuda_array_interface__ does not say which GPU holds the memory. */
static int locate(View *view)
{
    unsigned memory_type = 0;
    int ordinal = 0;
    Status status = {CUDA_ERROR_NO_DEVICE, "dlopen"};
    CUpointer_attribute names[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                   CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    void *values[] = {&memory_type, &ordinal};
    Py_BEGIN_ALLOW_THREADS
    if (driver_open(true))
        status = CU(cuPointerGetAttributes, 2, names, values, view->start);
    Py_END_ALLOW_THREADS
    if (status.code && status.code != CUDA_ERROR_INVALID_CONTEXT)
        return raise_driver_error(status, 0);
    if (!memory_type || ordinal < 0)
        return refuse("not_device_memory", "");
    view->device = ordinal;
    return 0;
}

static PyObject *from_device_pointer(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *owner = NULL;
    PyObject *shape = NULL;
    PyObject *strides = NULL;
    const char *dtype = NULL;
    unsigned long long stream = 0;
    View view = {.device = ON_HOST};
    if (!PyArg_ParseTuple(args, "OKsO!OK", &owner, &view.data, &dtype, &PyTuple_Type, &shape,
                          &strides, &stream))
        return NULL;
    view.stream = (CUstream)(uintptr_t)stream;
    view.dtype = dtype_from_name(dtype);
    if (!view.dtype) {
        refuse("dtype", "%s", dtype);
        return NULL;
    }
    if (PyTuple_GET_SIZE(shape) > VIEW_MAX_RANK) {
        refuse("rank", "%zd", PyTuple_GET_SIZE(shape));
        return NULL;
    }
    view.rank = (int)PyTuple_GET_SIZE(shape);
    if (read_sizes(shape, view.rank, view.shape) < 0)
        return NULL;
    if (strides == Py_None)
        view_make_contiguous(&view);
    else if (read_sizes(strides, view.rank, view.strides) < 0)
        return NULL;
    if (view_measure(&view) < 0 || (view.count && locate(&view) < 0))
        return NULL;
    return new_array(owner, &view);
}

int array_init(PyObject *module)
{
    is_neg_name = PyUnicode_InternFromString("is_neg");
    storage_offset_name = is_neg_name ? PyUnicode_InternFromString("storage_offset") : NULL;
    if (!storage_offset_name || from_dlpack_init() < 0)
        return -1;
    description_type = RECORD_TYPE(module, "ArrayDescription", "dtype", "shape", "strides",
                                   "offset", "span", "device");
    if (!description_type || PyModule_AddIntConstant(module, "MAX_RANK", VIEW_MAX_RANK) < 0 ||
        PyModule_AddIntMacro(module, ON_HOST) < 0 || PyModule_AddIntMacro(module, KIND_BOOL) < 0 ||
        PyModule_AddIntMacro(module, KIND_SIGNED) < 0 ||
        PyModule_AddIntMacro(module, KIND_UNSIGNED) < 0 ||
        PyModule_AddIntMacro(module, KIND_FLOAT) < 0)
        return -1;
    return PyModule_AddType(module, &array_type);
}

PyMethodDef array_methods[] = {
    {"enable_numpy", enable_numpy, METH_NOARGS, NULL},
    {"enable_tensors", enable_tensors, METH_VARARGS, NULL},
    {"replace_is_neg", replace_is_neg, METH_O, NULL},
    {"from_exchange", from_exchange, METH_O, NULL},
    {"from_capsule", from_capsule, METH_VARARGS, NULL},
    {"from_device_pointer", from_device_pointer, METH_VARARGS, NULL},
    {0},
};
