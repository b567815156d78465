#include "markers.h"
#include "os/system.h"

static StreamMarkers streams[MARKER_SLOTS];
static atomic_int count;
static Lock adding = LOCK_INITIALIZER;
static void (*on_new_way)(MarkWay);

static _Thread_local StreamMarkers *last_used;

static const void *thread_key(CUstream stream)
{
    return stream == CU_STREAM_PER_THREAD ? (const void *)&last_used : NULL;
}

static bool matches(const StreamMarkers *markers, CUcontext context, CUstream stream)
{
    return markers->stream == stream && markers->context == context &&
           markers->thread == thread_key(stream);
}

/* Newest first: after a reset, the context has the same handle and new markers. */
static StreamMarkers *search(CUcontext context, CUstream stream)
{
    for (int i = count - 1; i >= 0; i--) {
        if (matches(&streams[i], context, stream))
            return &streams[i];
    }
    return NULL;
}

static void set_way(StreamMarkers *markers, MarkWay way)
{
    markers->way = way;
    if (on_new_way)
        on_new_way(way);
}

static Device *enter_and_leave(int ordinal, int needs, Status *status)
{
    ContextScope scope;
    *status = device_leave(&scope, device_enter(&scope, ordinal, needs));
    return scope.device;
}

static StreamMarkers *add(CUcontext context, CUstream stream)
{
    CUdevice ordinal = 0;
    if (count == MARKER_SLOTS || CU(cuCtxGetDevice, &ordinal).code)
        return NULL;
    Status pinning;
    Device *device = enter_and_leave(ordinal, NEED_PINNED, &pinning);
    if (!device || device->context != context || is_sticky(pinning.code))
        return NULL;

    lock_acquire(&adding);
    StreamMarkers *markers = search(context, stream);
    if ((!markers || markers->device != device) && count < MARKER_SLOTS) {
        markers = &streams[count];
        *markers = (StreamMarkers){device, context, stream, thread_key(stream), .marker = NULL};
        set_way(markers, pinning.code ? MARK_NOT_AT_ALL : MARK_BY_STREAM_WRITE);
        if (!pinning.code) {
            markers->marker = &device->pinned->markers[count];
            markers->marker_on_device = device_address(device, markers->marker);
        }
        count++;
    }
    lock_release(&adding);
    return markers && markers->device == device ? markers : NULL;
}

StreamMarkers *markers_find(CUcontext context, CUstream stream)
{
    StreamMarkers *markers = last_used;
    if (!markers || !matches(markers, context, stream))
        markers = search(context, stream);
    /* A reset unregisters the pinned memory, and a marker aimed at it would be a fault of ours. */
    if (!markers || device_was_reset(markers->device))
        markers = add(context, stream);
    last_used = markers;
    return markers;
}

static Status mark_by_kernel(const StreamMarkers *markers, u64 value)
{
    Status status = STATUS_OK;
    if (!(markers->device->parts & NEED_SMALL_KERNELS))
        enter_and_leave(markers->device->ordinal, NEED_SMALL_KERNELS, &status);
    MarkLaunch launch = {markers->marker_on_device, value};
    return status.code ? status
                       : device_launch(markers->device->mark, 1, 1, markers->stream, &launch);
}

int markers_write(StreamMarkers *markers, u64 value)
{
    for (MarkWay way = markers->way; way != MARK_NOT_AT_ALL; set_way(markers, ++way)) {
        Status status = way == MARK_BY_KERNEL ? mark_by_kernel(markers, value)
                                              : CU(cuStreamWriteValue32_v2, markers->stream,
                                                   markers->marker_on_device, (cuuint32_t)value, 0);
        if (!status.code || is_sticky(status.code))
            return status.code;
        /* The process is exiting: nothing is wrong with this way of marking. */
        if (status.code == CUDA_ERROR_DEINITIALIZED)
            break;
    }
    return 0;
}

u64 markers_progress(const StreamMarkers *markers)
{
    u64 waited = 2 * markers->waited_for;
    if (!markers->marker)
        return waited;
    /* A marker holds the low 32 bits, and is never as far as 2^32 behind. */
    unsigned low = __atomic_load_n(markers->marker, __ATOMIC_ACQUIRE);
    u64 newest = 2 * markers->launched;
    u64 marked = newest - (unsigned)((unsigned)newest - low);
    return marked > waited && marked <= newest ? marked : waited;
}

int markers_count(void)
{
    return count;
}

StreamMarkers *markers_at(int index)
{
    return &streams[index];
}

int markers_index(const StreamMarkers *markers)
{
    return (int)(markers - streams);
}

void markers_on_new_way(void (*callback)(MarkWay way))
{
    on_new_way = callback;
}

void markers_after_fork(void)
{
    count = 0;
    last_used = NULL;
    lock_reset(&adding);
}
