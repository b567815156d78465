/* Facts about the driver and each GPU. Nothing here creates a context. */
#ifndef CUDADBG_QUERIES_H
#define CUDADBG_QUERIES_H

#include "contexts.h"

/* Remembers the calling line as the last one at which this GPU was seen working. Needs the GIL. */
void note_seen_alive(int ordinal);

/* A tuple of their ordinals. */
PyObject *devices_to_python(const DeviceSet *devices);

int queries_init(PyObject *module);

extern PyMethodDef queries_methods[];

#endif
