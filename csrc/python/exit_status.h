/* Changing the exit status from an atexit handler, where sys.exit has no effect. */
#ifndef CUDADBG_EXIT_STATUS_H
#define CUDADBG_EXIT_STATUS_H

#include "errors.h"

extern PyMethodDef exit_status_methods[];

#endif
