/* The most recent launches. */
#ifndef CUDADBG_RING_H
#define CUDADBG_RING_H

#include "backward.h"
#include "markers.h"

/* A driver queues about a thousand launches on a stream before it makes the host wait. */
enum { RING_SIZE = 16384 };

/* Whether markers can land after the launch before them has faulted is not known. A stream is
 * taken to get at most this many launches past a fault. */
enum { OVERSHOOT = 3 };

enum {
    LAUNCH_ACCEPTED = 1,     /* the call succeeded */
    LAUNCH_MET_FAULT = 2,    /* the context was dead by the end of it */
    LAUNCH_PROVEN = 4,       /* the context was idle and alive before it, and died in its wait */
    LAUNCH_START_MARKED = 8, /* a marker precedes it too */
    LAUNCH_RACED = 16,       /* another thread was launching on the stream, in an unknown order */
    LAUNCH_IN_BACKWARD = 32,
    LAUNCH_IS_KERNEL = 64,
    LAUNCH_IS_REPLAY = 128,
    LAUNCH_IS_SET_APART = 256, /* in a graph: no marker after it is within reach of an overshoot */
};

/* A pointer that a launch was given, to memory that its GPU cannot reach. */
enum { MOST_STRAYS = 4, STRAY_ON_HOST = -1 };
typedef struct {
    unsigned char argument; /* counted from 1; 0 ends a list */
    signed char device;     /* that has the memory, or STRAY_ON_HOST */
} Stray;

typedef struct {
    StreamMarkers *markers;
    u64 number; /* within the stream, so that one lost from the ring is missed; 0 for a wait */
    const char *name;
    int flags;
    unsigned graph; /* the serial number of the GraphRecord that it replays or is in, or 0 */
    Stray strays[MOST_STRAYS];
    Stack *stack;
    Stack *backward[BACKWARD_CALLERS];
    Stack *forward; /* of the autograd node that it works for */
} Entry;

typedef struct {
    int count;
    const Entry *items[RING_SIZE];
} EntryList;

/* Whether a dead context turned the call away. */
static inline bool entry_was_refused(const Entry *entry)
{
    return (entry->flags & (LAUNCH_MET_FAULT | LAUNCH_ACCEPTED)) == LAUNCH_MET_FAULT;
}

/* Gives it the calling thread's stack, and those of the backward() calls and the node it works for.
 */
void entry_take_stacks(Entry *entry);
void entry_release(const Entry *entry);

/* How many of the outermost frames of `forward` lead to this launch. It takes no lock. */
int entry_forward_depth(const Entry *entry);

/* Takes over the entry's references. Needs no GIL. */
void ring_add(const Entry *entry);

/* `listener`, which may be NULL, is called by each ring_add. */
void ring_on_add(void (*listener)(void));

/* A copy of the ring, oldest first. */
typedef struct {
    int count;
    Entry entries[RING_SIZE];
} Log;

/* Copies the ring, with references that ring_release_copy gives back. */
void ring_copy(Log *log);
void ring_release_copy(const Log *log);

/* Copies the ring with no lock and no references, so a stack may be freed under its reader. */
void ring_peek(Log *log);

void ring_before_fork(void);
void ring_after_fork(bool in_child);

#endif
