/* Queuing the survey kernel on an op's operands, and reading what it found. Only surveys_wait needs
 * the GIL. */
#ifndef CUDADBG_SURVEYS_H
#define CUDADBG_SURVEYS_H

#include "operand.h"
#include "os/system.h"

/* Guards all of the trace's shared state. Nothing waits or calls Python while holding it. */
extern Lock trace_lock;

/* Surveys the floats on each GPU, in PyTorch's current stream. The operands must stay where they
 * are until none is waiting. Returns false if that stream is capturing a graph. */
bool surveys_start(Operands *operands);

/* Reads those that have finished. Call it with the lock. */
void surveys_collect(void);

/* Waits for those started so far. Returns 1 when done, 0 at the deadline, or -1 with an exception.
 */
int surveys_wait(int64_t deadline_ns);

/* The first error that kept a survey from running on a live GPU, or 0. */
extern atomic_int surveys_trouble;

void surveys_after_fork(void);

#endif
