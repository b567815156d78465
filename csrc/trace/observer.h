/* Following each op from its start to its end. It runs inside PyTorch's dispatcher, on any thread,
 * with or without the GIL, and can raise nothing. */
#ifndef CUDADBG_OBSERVER_H
#define CUDADBG_OBSERVER_H

#include "ops.h"

extern const Observer op_observer;

/* Called after an op whenever Python has something to read. */
extern void (*observer_on_news)(void);

extern atomic_bool loss_is_scaled;
extern atomic_bool has_met_capture;
/* While this is set, this thread's ops are not followed. */
extern _Thread_local bool observer_is_paused;

/* Queues an op that only reads these operands, which it takes over. Returns false if memory is
 * short. */
bool observer_look_at(const char *name, Operands operands);

#endif
