/* The report that a process leaves when a signal ends it, so that Python never sees an error. */
#ifndef CUDADBG_SIGNALS_H
#define CUDADBG_SIGNALS_H

#include "python/errors.h"

void signals_after_fork(void);

extern PyMethodDef signals_methods[];

#endif
