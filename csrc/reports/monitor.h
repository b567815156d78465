/* A thread that wakes a few times a second, and tells Python if a context has died or a deferred
 * check has failed. The program's own threads may never ask, and the launch hooks may not take the
 * GIL. In a correct program it runs no Python code.
 *
 * It is started only once the process uses a GPU. By then the driver has threads of its own, so
 * this one does not make Python warn about a fork. */
#ifndef CUDADBG_MONITOR_H
#define CUDADBG_MONITOR_H

#include "python/errors.h"

#include <stdbool.h>

/* Whether the process is known to use a GPU. */
bool monitor_has_started(void);

/* Whether Python may have a failure to show before the process ends. Async-signal-safe. */
bool monitor_may_have_failure(void);

void monitor_after_fork(void);

extern PyMethodDef monitor_methods[];

#endif
