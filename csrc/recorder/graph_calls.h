/* The calls that capture, copy, instantiate, update and destroy a CUDA graph. They queue no work.
 */
#ifndef CUDADBG_GRAPH_CALLS_H
#define CUDADBG_GRAPH_CALLS_H

#include "calls.h"

/* NULL unless the function is one of them. Its role is then ROLE_GRAPH_CALL. */
const Symbol *graph_call_find(const char *name);

/* Makes the call, and returns its result. */
int graph_call_record(const Hook *hook, const Arguments *arguments);

/* Whether these calls must still be hooked after unwatch(): a recorded graph is alive, whose
 * handles may be reused and whose markers would spoil an update. */
bool graph_calls_outlast_watch(void);

#endif
