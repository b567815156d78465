/* Copying an array's memory to the host, for producers that offer no way of their own. */
#ifndef CUDADBG_DOWNLOAD_H
#define CUDADBG_DOWNLOAD_H

#include "python/errors.h"

extern PyMethodDef download_methods[];

#endif
