/* Facts about the driver and each GPU. Nothing here creates a context. */
#ifndef CUDADBG_PROBE_H
#define CUDADBG_PROBE_H

#include "python/errors.h"

/* Remembers the calling line as the last one at which this GPU was seen working. Needs the GIL. */
void probe_note_alive(int ordinal);

extern PyMethodDef probe_methods[];

#endif
