/* How far each stream has got. A marker is a number that the stream itself writes to pinned memory:
 * 2n - 1 just before its launch n, and 2n just after. Nothing here needs the GIL. */
#ifndef CUDADBG_MARKERS_H
#define CUDADBG_MARKERS_H

#include "gpu/device.h"

/* Each is tried when the driver refuses the one before. */
typedef enum { MARK_BY_STREAM_WRITE, MARK_BY_KERNEL, MARK_NOT_AT_ALL } MarkWay;

/* One stream of one context. Never freed. */
typedef struct {
    Device *device;
    CUcontext context;
    CUstream stream;
    const void *thread; /* for the per-thread default stream */
    unsigned *marker;   /* NULL if pinned memory could not be had */
    CUdeviceptr marker_on_device;
    _Atomic MarkWay way;

    _Atomic u64 launched;        /* the number of the newest launch */
    _Atomic u64 waited_for;      /* the newest that a wait has shown to be finished */
    _Atomic u64 last_collective; /* the newest that may need other ranks in order to finish */
    atomic_int launching;        /* threads that are in the middle of a launch */
    atomic_bool refused;         /* a call has been turned away since the context died */
} StreamMarkers;

/* The markers of `stream` in the current context, which must be a device's primary one. NULL if it
 * is not, or if there are too many streams. */
StreamMarkers *markers_find(CUcontext context, CUstream stream);

/* Queues a marker. Returns 0, or the sticky error that prevented it. */
int markers_write(StreamMarkers *markers, u64 value);

/* The newest marker value that is known to have been reached. It makes no driver call. */
u64 markers_progress(const StreamMarkers *markers);

/* Streams are numbered from 0 in the order they were first seen. */
int markers_count(void);
StreamMarkers *markers_at(int index);
int markers_index(const StreamMarkers *markers);

/* `callback` runs, on any thread and without the GIL, when a stream is first seen or falls back. */
void markers_on_new_way(void (*callback)(MarkWay way));

void markers_after_fork(void);

#endif
