/* The graph that a stream is capturing. Nothing here needs the GIL; the context must be current. */
#ifndef CUDADBG_CAPTURE_H
#define CUDADBG_CAPTURE_H

#include "driver.h"

typedef struct {
    cuuint64_t id; /* unique in the process; 0 if there is no capture, or it has been spoiled */
    CUgraph graph;
} Capture;

Status capture_find(CUstream stream, Capture *capture);

typedef struct {
    atomic_bool is_watched; /* otherwise the driver will never tell */
    atomic_bool is_over;
} GraphLife;

/* Has the driver set `is_over`, and then graph_life_ended, once the graph and every executable made
 * from it are destroyed and their last replay has finished. Keep `life` until then. */
Status capture_watch(const Capture *capture, GraphLife *life);

/* Clear it before looking for the lives that are over. */
extern atomic_bool graph_life_ended;

#endif
