#include "from_numpy.h"

#define NPY_NO_DEPRECATED_API NPY_1_25_API_VERSION
#define NPY_TARGET_VERSION NPY_1_25_API_VERSION
#include <dlpack/dlpack.h>
#include <numpy/arrayobject.h>

_Static_assert(NPY_MAXDIMS <= VIEW_MAX_RANK, "a View must hold any NumPy shape");

static bool enabled;

int ndarray_enable(void)
{
    if (!enabled && PyArray_ImportNumPyAPI() < 0)
        return -1;
    enabled = true;
    return 0;
}

bool ndarray_check(PyObject *object)
{
    return enabled && PyArray_Check(object);
}

static const Dtype *dtype_of(PyArrayObject *array)
{
    int type = PyArray_TYPE(array);
    int bits = (int)PyArray_ITEMSIZE(array) * 8;
    if (PyTypeNum_ISSIGNED(type))
        return dtype_from_dlpack(kDLInt, bits);
    if (PyTypeNum_ISUNSIGNED(type))
        return dtype_from_dlpack(kDLUInt, bits);
    if (PyTypeNum_ISFLOAT(type))
        return dtype_from_dlpack(kDLFloat, bits);
    if (PyTypeNum_ISCOMPLEX(type))
        return dtype_from_dlpack(kDLComplex, bits);
    if (PyTypeNum_ISBOOL(type))
        return dtype_from_dlpack(kDLBool, bits);
    /* NumPy has no bfloat16 of its own; JAX and TensorFlow use this one. */
    if (strcmp(PyArray_DESCR(array)->typeobj->tp_name, "ml_dtypes.bfloat16") == 0)
        return dtype_from_dlpack(kDLBfloat, bits);
    return NULL;
}

int ndarray_view(PyObject *object, View *view)
{
    PyArrayObject *array = (PyArrayObject *)object;
    view->dtype = dtype_of(array);
    if (!view->dtype)
        return refuse("dtype", "%S", (PyObject *)PyArray_DESCR(array));
    view->data = (uintptr_t)PyArray_DATA(array);
    view->swapped = PyArray_ISBYTESWAPPED(array);
    view->device = ON_HOST;
    view->stream = NULL;
    view->rank = PyArray_NDIM(array);
    for (int i = 0; i < view->rank; i++) {
        view->shape[i] = PyArray_DIM(array, i);
        view->strides[i] = PyArray_STRIDE(array, i);
    }
    return view_measure(view);
}
