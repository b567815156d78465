/* Waiting for the GPU without the GIL, and open to Ctrl-C. */
#ifndef CUDADBG_WAIT_H
#define CUDADBG_WAIT_H

#include "device.h"

#define WAIT_FOREVER INT64_MAX

/* The time that is `seconds` from now. Infinity gives WAIT_FOREVER. */
int64_t deadline_after(double seconds);

/* Runs inside a ContextScope, without the GIL. Gives CUDA_ERROR_NOT_READY while there is more to
 * wait. */
typedef Status (*Poll)(void *subject);

/* Called with the GIL, again and again, once a wait has lasted a second. Returns 0 or -1. */
typedef int (*LongWait)(double seconds);

/* Stops this thread's waits from running signal handlers, and has them call `during` instead. NULL
 * undoes that. Returns the previous setting. */
LongWait wait_leave_signals_to(LongWait during);

/* Call with the GIL. Returns 1 when done, 0 at the deadline, or -1 with an exception set. */
int wait_until(int ordinal, Poll poll, void *subject, int64_t deadline_ns);

/* The same, for the work that is in `stream` now. Later work does not prolong the wait. */
int wait_for_stream(int ordinal, CUstream stream, int64_t deadline_ns);

#endif
