/* Turning a kernel's rows, and its rule in Python, into the demands of one call. */
#ifndef CUDADBG_DEMANDS_H
#define CUDADBG_DEMANDS_H

#include "call.h"

/* Reads a row as _guards/rows.py encodes it. Returns 0 or -1. */
int range_read(PyObject *row, Py_ssize_t value_count, Range *range);

/* Fills in the call's demands. It may fail on a call that the op itself is about to refuse. */
int demands_gather(Call *call);
void demands_clear(Call *call);

/* A tuple of the call's arguments, in the schema's order. */
PyObject *call_arguments(const Call *call);

#endif
