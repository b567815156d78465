/* A small private copy of a DataLoader's batch, from which a failure can be traced to a sample. */
#ifndef CUDADBG_SKETCH_H
#define CUDADBG_SKETCH_H

#include "view.h"

int sketch_init(PyObject *module);

extern PyMethodDef sketch_methods[];

#endif
