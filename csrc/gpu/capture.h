/* The graph that a stream is capturing. Nothing here needs the GIL; the context must be current. */
#ifndef CUDADBG_CAPTURE_H
#define CUDADBG_CAPTURE_H

#include "driver.h"

typedef struct {
    cuuint64_t id; /* unique in the process; 0 if there is no capture, or it has been spoiled */
    CUgraph graph;
} Capture;

Status capture_find(CUstream stream, Capture *capture);

/* What the next node that a stream captures will depend on. */
typedef struct {
    CUgraphNode only_node; /* NULL if there are none or several */
    bool is_programmatic;  /* the next node may start before one of them has finished */
} CaptureTail;

Status capture_tail(CUstream stream, CaptureTail *tail);

typedef struct {
    atomic_bool is_watched; /* otherwise the driver will never tell */
    atomic_bool is_over;
} GraphLife;

/* Has the driver set `is_over`, and then add to graph_lives_ended, once the graph and every
 * executable made from it are destroyed and their last replay has finished. Keep `life` until then.
 */
Status graph_watch(CUgraph graph, GraphLife *life);

/* Read it before looking for the lives that are over, and look again only once it has changed. */
extern atomic_uint graph_lives_ended;

#endif
