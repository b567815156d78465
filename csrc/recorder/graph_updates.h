/* An executable can be updated only from a graph of its own shape, and two captures of the same
 * work may have been given different markers. Nothing here needs the GIL, or the graphs' lock. */
#ifndef CUDADBG_GRAPH_UPDATES_H
#define CUDADBG_GRAPH_UPDATES_H

#include "gpu/driver.h"

/* Notes where the executable has markers: where `graph` has. With NULL, it has been destroyed. */
void updates_note_shape(CUgraphExec executable, CUgraph graph);

/* A clone of `graph` that has idle markers just where the executable has its own, or where the
 * child graph in its `node` has, if that is given. NULL if none is needed, or none can be made. */
CUgraph updates_fit(CUgraphExec executable, CUgraphNode node, CUgraph graph);

void updates_after_fork(void);

#endif
