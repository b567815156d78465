/* Running a guarded op: its checks, and then the kernel beneath. */
#ifndef CUDADBG_GUARD_H
#define CUDADBG_GUARD_H

#include "call.h"

int guard_init(PyObject *module);

/* A GuardKernel's vectorcall. The op's arguments may follow PyTorch's set of dispatch keys. */
PyObject *guard_call(PyObject *self, PyObject *const *args, size_t count_and_flag,
                     PyObject *keywords);

extern PyMethodDef guard_methods[];

#endif
