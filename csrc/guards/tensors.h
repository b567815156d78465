/* What the guards ask about PyTorch's tensors and about the running call. */
#ifndef CUDADBG_TENSORS_H
#define CUDADBG_TENSORS_H

#include "arrays/view.h"
#include "call.h"

/* Views a tensor of any class. Finding its stream doubles the cost. Returns 0 or -1. */
int tensor_view(PyObject *tensor, bool with_stream, View *view);

/* Whether this positional argument was made by PyTorch's C++ code, and never shown to Python. */
bool tensor_is_unnamed(PyObject *tensor);

/* Whether, besides, only the C++ function that is calling holds its memory. Returns 1, 0 or -1. */
int tensor_is_fresh(PyObject *tensor);

/* The frame that called into PyTorch, borrowed, if it is in torch.nn.functional. Otherwise NULL. */
PyFrameObject *functional_frame(void);

/* The shape that the program gave an operand which PyTorch has since reshaped, or None. `passed_as`
 * is a parameter of the torch.nn.functional function, or True for the tensor that it is a view of.
 */
PyObject *shape_as_passed(PyObject *operand, PyObject *passed_as);

/* Returns 1, 0 or -1. */
int stream_is_capturing(int device, CUstream stream);

/* Waits for the current stream of the first GPU that holds one of `values`, unless it is being
 * captured. Returns 0 or -1. */
int drain_stream_of(PyObject *const *values, Py_ssize_t count);

static inline int call_drain_stream(const Call *call)
{
    return drain_stream_of(call->values, PyTuple_GET_SIZE(call->kernel->names));
}

#endif
