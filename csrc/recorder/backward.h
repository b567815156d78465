/* Autograd launches from threads of its own, which have no frames of the caller's. This ties those
 * launches to the backward() call that is waiting for them. */
#ifndef CUDADBG_BACKWARD_H
#define CUDADBG_BACKWARD_H

#include "python/stacks.h"

#include <stdbool.h>

enum { BACKWARD_CALLERS = 2 };

bool is_autograd_thread(void);

/* Whether this thread is doing backward work. On an autograd thread, `callers` gets new references
 * to the waiting calls; the second is set only if they come from different places. Needs no GIL. */
bool backward_context(Stack *callers[BACKWARD_CALLERS]);

/* call_as_backward(function, *args, **kwargs) */
PyObject *call_as_backward(PyObject *module, PyObject *const *args, Py_ssize_t count,
                           PyObject *keywords);

void backward_after_fork(void);

#endif
