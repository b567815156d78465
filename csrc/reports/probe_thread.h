/* A sleeping thread that does for a signal handler what the handler must not: call CUDA or Python.
 * It is started only once the process uses a GPU. By then the driver has threads of its own, so
 * this one does not make Python warn about a fork. */
#ifndef CUDADBG_PROBE_THREAD_H
#define CUDADBG_PROBE_THREAD_H

#include "gpu/contexts.h"

typedef struct {
    GpuState state;
    DeviceSet dead;
    const atomic_int *codes; /* by ordinal, for the dead ones */
} GpuVerdict;

/* Does nothing after the first time. Needs no GIL. */
void probe_thread_start(void);

/* Needs the GIL. */
void probe_thread_set_reporter(PyObject *function);

/* These two are async-signal-safe, for one caller at a time, and give up after a few seconds. */
GpuVerdict probe_thread_probe(void);
void probe_thread_report_from_python(void);

void probe_thread_after_fork(void);

#endif
