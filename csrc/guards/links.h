/* All that the guards use of PyTorch and of cudadbg's Python layer. _guards/links.py supplies it.
 */
#ifndef CUDADBG_LINKS_H
#define CUDADBG_LINKS_H

#include "python/errors.h"

/* PyTorch's C functions, which run no Python. The tensor methods are those of the base class, so a
 * subclass cannot answer in their place. */
#define TORCH_LINKS(LINK)                                                                          \
    LINK(tensor_type)                                                                              \
    LINK(size)                                                                                     \
    LINK(stride)                                                                                   \
    LINK(get_device)                                                                               \
    LINK(sparse_dim)                                                                               \
    LINK(any)                                                                                      \
    LINK(requires_grad)                                                                            \
    LINK(is_inference)                                                                             \
    LINK(view_base)                                                                                \
    LINK(use_count)                                                                                \
    LINK(storage)                                                                                  \
    LINK(storage_address)                                                                          \
    LINK(storage_use_count)                                                                        \
    LINK(empty_like)                                                                               \
    LINK(new_empty)                                                                                \
    LINK(as_strided)                                                                               \
    LINK(copy)                                                                                     \
    LINK(expand)                                                                                   \
    LINK(detach)                                                                                   \
    LINK(set_data)                                                                                 \
    LINK(key_bits)                                                                                 \
    LINK(plain_key_bits)                                                                           \
    LINK(current_stream)                                                                           \
    LINK(is_grad_enabled)                                                                          \
    LINK(is_inference_mode)                                                                        \
    LINK(has_forward_ad)                                                                           \
    LINK(backward_task)                                                                            \
    LINK(no_torch_function)                                                                        \
    LINK(restore_torch_function)                                                                   \
    LINK(disable_torch_function)                                                                   \
    LINK(functional_globals)

/* State that is only read, and then functions that are called with the signal handlers held. */
#define PYTHON_LINKS(LINK)                                                                         \
    LINK(optimizers)                                                                               \
    LINK(thread_trains)                                                                            \
    LINK(deferral)                                                                                 \
    LINK(failed)                                                                                   \
    LINK(word)                                                                                     \
    LINK(adapt)                                                                                    \
    LINK(conclude)                                                                                 \
    LINK(triage)                                                                                   \
    LINK(while_waiting)                                                                            \
    LINK(keep_from_backward)                                                                       \
    LINK(when_idle)

#define LINK_FIELD(name) PyObject *name;
typedef struct {
    TORCH_LINKS(LINK_FIELD)
    PYTHON_LINKS(LINK_FIELD)
} Links;
#undef LINK_FIELD

extern Links links;

/* Fills `links` from the attributes of `source`. Returns 0 or -1. */
int links_read(PyObject *source);

#define ARGUMENTS(...) ((PyObject *const[]){__VA_ARGS__})
#define ARGUMENT_COUNT(...) (sizeof ARGUMENTS(__VA_ARGS__) / sizeof(PyObject *))

#define CALL(function, ...)                                                                        \
    PyObject_Vectorcall(function, ARGUMENTS(__VA_ARGS__), ARGUMENT_COUNT(__VA_ARGS__), NULL)
#define CALL_PYTHON(function, ...)                                                                 \
    call_holding_signals(function, ARGUMENTS(__VA_ARGS__), ARGUMENT_COUNT(__VA_ARGS__))

/* Each consumes a call's result, which may be NULL, and returns -1 on failure. */
int take_truth(PyObject *result);
int take_integer(PyObject *result, long long *value);

/* Removes the exception that is set, and returns it with its traceback. */
PyObject *take_exception(void);
/* Sets it again, and takes over the reference. Returns -1. */
int restore_exception(PyObject *error);

#endif
