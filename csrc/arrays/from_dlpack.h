/* DLPack's two routes to a View. A producer's description is checked before it is believed. */
#ifndef CUDADBG_FROM_DLPACK_H
#define CUDADBG_FROM_DLPACK_H

#include "view.h"

#include <dlpack/dlpack.h>

int from_dlpack_init(void);

/* The table that `type` offers, or NULL. Only on failure is an exception set. */
const DLPackExchangeAPI *exchange_api_of(PyObject *type);

/* The view borrows from `object`, and has the producer's current stream if that is asked for. */
int exchange_view(const DLPackExchangeAPI *api, PyObject *object, bool with_stream, View *view);

/* The view borrows from `capsule`. That is left unconsumed, so that its own destructor gives the
 * memory back to the producer. */
int capsule_view(PyObject *capsule, CUstream stream, View *view);

#endif
