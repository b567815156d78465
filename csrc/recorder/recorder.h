/* The flight recorder, as Python sees it. */
#ifndef CUDADBG_RECORDER_H
#define CUDADBG_RECORDER_H

#include "python/errors.h"

int recorder_init(PyObject *module);
void recorder_after_fork(void);

extern PyMethodDef recorder_methods[];

#endif
