/* The checks in CUDA graphs, from capture until the graph is destroyed. The GIL guards this state.
 */
#ifndef CUDADBG_GRAPHS_H
#define CUDADBG_GRAPHS_H

#include "verdicts.h"

/* Gives a check a verdict of its own in the graph that `stream` is capturing, and fills in the
 * launch's `verdict`, `alarm` and `slot`. It takes over the subject, even if it fails. */
int graphs_add_check(Device *device, CUstream stream, Subject *subject, CheckLaunch *launch);

/* Moves the replays' failures to _core.failed, and frees what destroyed graphs held. It makes no
 * driver call, and reads one word for each GPU unless there is something to do. */
int graphs_collect(void);

/* Whether a replay has failed since the last collection. */
bool graphs_have_failures(void);

/* As slots_devices_with_failed_checks, for the failures that have not been collected. */
DeviceSet graphs_exposed_devices(void);

void graphs_after_fork(void);

extern PyMethodDef graphs_methods[];

#endif
