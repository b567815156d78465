/* All use of the NumPy C API. */
#ifndef CUDADBG_FROM_NUMPY_H
#define CUDADBG_FROM_NUMPY_H

#include "view.h"

/* Imports NumPy. Until then no object counts as an array, and importing cudadbg stays cheap. */
int ndarray_enable(void);

bool ndarray_check(PyObject *object);

/* The view borrows from `object`, which must have passed ndarray_check. */
int ndarray_view(PyObject *object, View *view);

#endif
