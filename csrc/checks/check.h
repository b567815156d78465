/* _core.check, which reads its arguments and sends the check to the host or to a GPU. */
#ifndef CUDADBG_CHECK_H
#define CUDADBG_CHECK_H

#include "python/errors.h"

int check_init(PyObject *module);

extern PyMethodDef check_methods[];

#endif
