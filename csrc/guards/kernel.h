/* _core.GuardKernel: the callable that PyTorch's dispatcher holds in place of an op's kernel. */
#ifndef CUDADBG_GUARD_KERNEL_H
#define CUDADBG_GUARD_KERNEL_H

#include "python/errors.h"

int guard_kernel_init(PyObject *module);

#endif
