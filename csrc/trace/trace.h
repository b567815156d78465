/* The trace of NaNs, as Python starts it and hears from it. */
#ifndef CUDADBG_TRACE_H
#define CUDADBG_TRACE_H

#include "python/errors.h"

int trace_init(PyObject *module);
void trace_after_fork(void);

#endif
