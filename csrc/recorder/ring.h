/* The most recent launches. */
#ifndef CUDADBG_RING_H
#define CUDADBG_RING_H

#include "backward.h"
#include "markers.h"

enum {
    LAUNCH_ACCEPTED = 1,     /* the call succeeded */
    LAUNCH_MET_FAULT = 2,    /* the context was dead by the end of it */
    LAUNCH_PROVEN = 4,       /* the context was idle and alive before it, and died in its wait */
    LAUNCH_START_MARKED = 8, /* a marker precedes it too */
    LAUNCH_RACED = 16,       /* another thread was launching on the stream, in an unknown order */
    LAUNCH_IN_BACKWARD = 32,
    LAUNCH_IS_KERNEL = 64,
};

typedef struct {
    StreamMarkers *markers;
    u64 number; /* within the markers, so that a launch lost from the ring is missed; 0 for a wait
                 */
    const char *name;
    int flags;
    Stack *stack;
    Stack *backward[BACKWARD_CALLERS];
} Entry;

/* Takes over the entry's references. Needs no GIL. */
void ring_add(const Entry *entry);

/* `listener`, which may be NULL, is called by each ring_add. */
void ring_on_add(void (*listener)(void));

/* Bit n stands for cuda:n. */
typedef u64 DeviceSet;

/* The launches that may have killed these contexts, for when Python cannot weigh a snapshot: the
 * proven one, or else the first unfinished one of each stream, oldest first. Returns how many. It
 * takes no lock, so the entries may change under the caller. */
int ring_suspects(DeviceSet dead, const Entry **suspects, int most);

/* Which of these GPUs most likely had the fault that ended them all: that of the first suspect, or
 * else that of the newest launch. -1 if none of them has a recorded launch. It takes no lock. */
int ring_likeliest_device(DeviceSet dead);

/* likeliest_device(dead) -> the same, or with nothing recorded this thread's own device. */
PyObject *likeliest_device(PyObject *module, PyObject *args);

/* snapshot(device) -> (streams, entries), with no driver call. Entries are oldest first. */
PyObject *ring_snapshot(PyObject *module, PyObject *args);

int ring_init(PyObject *module);

#endif
