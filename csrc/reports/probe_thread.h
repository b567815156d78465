/* A sleeping thread that does for a signal handler what the handler must not: call CUDA or Python.
 * It is not the monitor's thread, which may be waiting for the GIL when a signal comes. Like that
 * one, it is started only once the process uses a GPU. */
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

/* For a SIGTERM that found the main thread holding the GIL. If this returns true, the handler must
 * return. That thread then reports before its next line of Python, and the process dies of SIGTERM
 * after the report, or after a few seconds without one. */
bool probe_thread_terminate_after_python(void);

void probe_thread_after_fork(void);

#endif
