#include "tracks.h"
#include "os/system.h"

static Track tracks[MARKER_SLOTS];
static atomic_int count;
static Lock adding = LOCK_INITIALIZER;
static void (*on_new_way)(MarkWay);

static _Thread_local Track *last_used;

static const void *thread_key(CUstream stream)
{
    return stream == CU_STREAM_PER_THREAD ? (const void *)&last_used : NULL;
}

static bool matches(const Track *track, CUcontext context, CUstream stream)
{
    return track->stream == stream && track->context == context &&
           track->thread == thread_key(stream);
}

/* Newest first: after a reset, the context has the same handle and a new track. */
static Track *search(CUcontext context, CUstream stream)
{
    for (int i = count - 1; i >= 0; i--) {
        if (matches(&tracks[i], context, stream))
            return &tracks[i];
    }
    return NULL;
}

static void set_way(Track *track, MarkWay way)
{
    track->way = way;
    if (on_new_way)
        on_new_way(way);
}

static Device *enter_and_leave(int ordinal, int needs, Status *status)
{
    ContextScope scope;
    *status = device_leave(&scope, device_enter(&scope, ordinal, needs));
    return scope.device;
}

static Track *add(CUcontext context, CUstream stream)
{
    CUdevice ordinal = 0;
    if (count == MARKER_SLOTS || CU(cuCtxGetDevice, &ordinal).code)
        return NULL;
    Status pinning;
    Device *device = enter_and_leave(ordinal, NEED_PINNED, &pinning);
    if (!device || device->context != context || is_sticky(pinning.code))
        return NULL;

    lock_acquire(&adding);
    Track *track = search(context, stream);
    if ((!track || track->device != device) && count < MARKER_SLOTS) {
        track = &tracks[count];
        *track = (Track){device, context, stream, thread_key(stream), .marker = NULL};
        set_way(track, pinning.code ? MARK_NOT_AT_ALL : MARK_BY_STREAM_WRITE);
        if (!pinning.code) {
            track->marker = &device->pinned->markers[count];
            track->marker_on_device = device_address(device, track->marker);
        }
        count++;
    }
    lock_release(&adding);
    return track && track->device == device ? track : NULL;
}

Track *track_find(CUcontext context, CUstream stream)
{
    Track *track = last_used;
    if (!track || !matches(track, context, stream))
        track = search(context, stream);
    /* A reset unregisters the pinned memory, and a marker aimed at it would be a fault of ours. */
    if (!track || device_was_reset(track->device))
        track = add(context, stream);
    last_used = track;
    return track;
}

static Status mark_by_kernel(const Track *track, u64 value)
{
    Status status = STATUS_OK;
    if (!(track->device->parts & NEED_SMALL_KERNELS))
        enter_and_leave(track->device->ordinal, NEED_SMALL_KERNELS, &status);
    MarkLaunch launch = {track->marker_on_device, value};
    return status.code ? status : device_launch(track->device->mark, 1, 1, track->stream, &launch);
}

int track_mark(Track *track, u64 value)
{
    for (MarkWay way = track->way; way != MARK_NOT_AT_ALL; set_way(track, ++way)) {
        Status status = way == MARK_BY_KERNEL ? mark_by_kernel(track, value)
                                              : CU(cuStreamWriteValue32_v2, track->stream,
                                                   track->marker_on_device, (cuuint32_t)value, 0);
        if (!status.code || is_sticky(status.code))
            return status.code;
        /* The process is exiting: nothing is wrong with this way of marking. */
        if (status.code == CUDA_ERROR_DEINITIALIZED)
            break;
    }
    return 0;
}

u64 track_progress(const Track *track)
{
    u64 waited = 2 * track->waited_for;
    if (!track->marker)
        return waited;
    /* A marker holds the low 32 bits, and is never as far as 2^32 behind. */
    unsigned low = __atomic_load_n(track->marker, __ATOMIC_ACQUIRE);
    u64 newest = 2 * track->launched;
    u64 marked = newest - (unsigned)((unsigned)newest - low);
    return marked > waited && marked <= newest ? marked : waited;
}

int track_count(void)
{
    return count;
}

Track *track_at(int index)
{
    return &tracks[index];
}

void tracks_on_new_way(void (*callback)(MarkWay way))
{
    on_new_way = callback;
}

void tracks_after_fork(void)
{
    count = 0;
    last_used = NULL;
    lock_reset(&adding);
}
