/* Which launches inside a graph may have been running at a fault. As attribution.h, this takes no
 * lock, allocates nothing and makes no driver call. */
#ifndef CUDADBG_GRAPH_WINDOW_H
#define CUDADBG_GRAPH_WINDOW_H

#include "gpu/contexts.h"
#include "ring.h"

typedef struct {
    bool is_in_graph; /* a replay is suspect. Otherwise the rest is empty */
    EntryList suspects;
    /* Those that an overshoot could hide. With no suspects, the launches either side of the place
     * that the replay had reached. */
    EntryList nearby;
    size_t launch_count;       /* in the whole of the suspect graphs */
    bool can_be_narrowed;      /* by capturing with sync=True */
    bool has_gaps;             /* they hold work that was not recorded, or is not listed */
    bool has_unusable_markers; /* so the whole of a graph is suspect */
    bool has_unseen_replay;    /* a graph was running that no suspect launch is known to hold */
} GraphWindow;

/* Looks into the replays among `launches`, and into any other graph that was running. */
void graph_window_find(GraphWindow *window, const EntryList *launches, DeviceSet dead,
                       bool is_proven);

bool graph_is_running_on(int device);

#endif
