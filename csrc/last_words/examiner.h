/* A sleeping thread that does for a signal handler what the handler must not: call CUDA or Python.
 * It is started only once the process uses a GPU. By then the driver has threads of its own, so
 * this one does not make Python warn about a fork. */
#ifndef CUDADBG_EXAMINER_H
#define CUDADBG_EXAMINER_H

#include "recorder/ring.h"

typedef enum { GPU_UNKNOWN, GPU_ALIVE, GPU_DEAD } GpuState;

typedef struct {
    GpuState state;
    DeviceSet dead;
    const atomic_int *codes; /* by ordinal, for the dead ones */
} GpuVerdict;

/* Does nothing after the first time. Needs no GIL. */
void examiner_start(void);

/* Needs the GIL. */
void examiner_set_elaborator(PyObject *function);

/* These two are async-signal-safe, for one caller at a time, and give up after a few seconds. */
GpuVerdict examiner_probe(void);
void examiner_elaborate(void);

void examiner_after_fork(void);

#endif
