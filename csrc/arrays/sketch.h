/* A small private copy of a DataLoader's batch, from which a failure can be traced to a sample. */
#ifndef CUDADBG_SKETCH_H
#define CUDADBG_SKETCH_H

#include "view.h"

int sketch_init(PyObject *module);

/* Does what _core.sketch does, and gives the bytes in `size` too. */
PyObject *sketch_make(PyObject *value, PyObject *limits, i64 *size);

extern PyMethodDef sketch_methods[];

#endif
