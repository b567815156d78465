/* The flight recorder, as Python sees it. */
#ifndef CUDADBG_RECORDER_H
#define CUDADBG_RECORDER_H

#include "python/errors.h"

#include <stdbool.h>

int recorder_init(PyObject *module);
void recorder_before_fork(void);
void recorder_after_fork(bool in_child);

extern PyMethodDef recorder_methods[];

#endif
