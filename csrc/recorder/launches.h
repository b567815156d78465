/* What happens around one launch. None of it takes the GIL: PyTorch launches without it, while
 * holding locks that a thread with the GIL may be waiting for. */
#ifndef CUDADBG_LAUNCHES_H
#define CUDADBG_LAUNCHES_H

#include "captured.h"

typedef struct {
    Entry entry; /* its `markers` is NULL if this launch is not recorded */
    Role role;
    bool waits;   /* sync mode has emptied the context before it */
    u64 activity; /* in sync mode, how many launches had begun anywhere by then */
    CapturedCall captured;
} Launch;

/* Each begin is followed, on the same thread, by an end. */
void launch_begin(Launch *launch, const LaunchCall *call);
void launch_end(Launch *launch, const char *name, int result);

/* Around the program's own wait for a stream. Without markers, only these show what has finished.
 */
typedef struct {
    StreamMarkers *markers;
    u64 launched;
} Wait;

void wait_begin(Wait *wait, CUcontext context, CUstream stream);
void wait_end(const Wait *wait, const char *name, int result);

/* For a call that a dead context has turned away. Only the first one is kept. */
void note_refusal(const char *name);

/* Forgets the sticky error, after a launch has shown that the context was reset or spared. */
void resume_recording(void);

/* NCCL launches a group's collectives only when the group ends. */
void group_start(void);
void group_end(void);

/* The first is called before a graph capture begins, and the second once it is over. */
void capture_start(CUstream stream);
void capture_end(CUstream stream);
bool any_capture_is_open(void);

bool launches_are_recorded(void);

/* Forgets open captures, whose end will not be seen once the hooks are gone. */
void launches_configure(bool recording, bool sync);

void launches_after_fork(void);

#endif
