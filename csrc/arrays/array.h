/* Any array -> one View. NumPy's arrays and plain PyTorch tensors are read directly; Python wraps
 * everything else in a _core.Array first. */
#ifndef CUDADBG_ARRAY_H
#define CUDADBG_ARRAY_H

#include "view.h"

int array_init(PyObject *module);

/* Returns 1 with a view that borrows from `object`, 0 if Python must adapt it first, or -1. */
int array_view(PyObject *object, View *view);

/* The same for a PyTorch tensor of any class, as one of PyTorch's own kernels would read it. */
int array_view_as_stored(PyObject *tensor, bool with_stream, View *view);

/* The same for a plain tensor only, with no stream. It keeps the GIL, and ignores the negative bit.
 */
int array_view_plain(PyObject *tensor, View *view);

/* Whether the producer may reuse the memory before our kernel has run, once `object` is gone. */
bool array_must_be_kept(PyObject *object);

extern PyMethodDef array_methods[];

#endif
