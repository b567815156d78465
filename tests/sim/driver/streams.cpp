// Streams, events, capture and graphs.
#include "../core/capture.h"
#include "driver.h"

using namespace sim;

#define STREAM_CALL(handle)                                                                        \
    DRIVER_CALL(context);                                                                          \
    Stream *stream = nullptr;                                                                      \
    TRY(find_stream(handle, &stream))

namespace
{

CUresult put_new_stream(CUstream *handle, unsigned flags, int priority)
{
    if (handle == nullptr || flags > CU_STREAM_NON_BLOCKING) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    put_handle(handle, create_stream(*thread.context, flags, priority));
    return *handle != nullptr ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

} // namespace

CUresult cuStreamCreate(CUstream *handle, unsigned flags)
{
    DRIVER_CALL(live_context);
    return put_new_stream(handle, flags, 0);
}

CUresult cuStreamCreateWithPriority(CUstream *handle, unsigned flags, int priority)
{
    DRIVER_CALL(live_context);
    return put_new_stream(handle, flags, priority);
}

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest)
{
    DRIVER_CALL(live_context);
    put(least, 0); // either may be null
    put(greatest, greatest_priority);
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream handle)
{
    DRIVER_CALL(context);
    return destroy_stream(handle);
}

CUresult cuStreamQuery(CUstream handle)
{
    STREAM_CALL(handle);
    return query(*stream);
}

CUresult cuStreamSynchronize(CUstream handle)
{
    STREAM_CALL(handle);
    return synchronize(*stream);
}

CUresult cuStreamGetCtx(CUstream handle, CUcontext *context)
{
    DRIVER_CALL(init);
    if (handle == nullptr || handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD) {
        return thread.context == nullptr ? CUDA_ERROR_INVALID_CONTEXT
                                         : put_handle(context, thread.context);
    }
    const Stream *stream = stream_at(handle);
    return stream == nullptr ? CUDA_ERROR_INVALID_HANDLE : put_handle(context, stream->device);
}

SINCE(12000, cuStreamGetId)
CUresult since::cuStreamGetId(CUstream handle, unsigned long long *id)
{
    STREAM_CALL(handle);
    return put(id, stream->id);
}

CUresult cuStreamWaitEvent(CUstream handle, CUevent event_handle, unsigned flags)
{
    STREAM_CALL(handle);
    Event *event = nullptr;
    TRY(find_event(event_handle, &event));
    return flags != 0 ? CUDA_ERROR_INVALID_VALUE : wait_for(*stream, *event);
}

SINCE(11070, cuStreamWriteValue32_v2)
CUresult since::cuStreamWriteValue32_v2(CUstream handle, CUdeviceptr address, cuuint32_t value,
                                        unsigned flags)
{
    STREAM_CALL(handle);
    return flags > CU_STREAM_WRITE_VALUE_NO_MEMORY_BARRIER ? CUDA_ERROR_INVALID_VALUE
                                                           : write_value(*stream, address, value);
}

#undef cuStreamWriteValue32

// The first version needs a kernel module option that is off by default.
extern "C" CUresult cuStreamWriteValue32(CUstream handle, CUdeviceptr /*address*/,
                                         cuuint32_t /*value*/, unsigned /*flags*/)
{
    STREAM_CALL(handle);
    return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuEventCreate(CUevent *handle, unsigned flags)
{
    DRIVER_CALL(live_context);
    return create_event(*thread.context, flags, reinterpret_cast<Event **>(handle));
}

CUresult cuEventDestroy(CUevent handle)
{
    DRIVER_CALL(context);
    return destroy_event(handle);
}

CUresult cuEventRecord(CUevent event_handle, CUstream handle)
{
    STREAM_CALL(handle);
    Event *event = nullptr;
    TRY(find_event(event_handle, &event));
    return record(*event, *stream);
}

CUresult cuEventQuery(CUevent handle)
{
    DRIVER_CALL(init);
    Event *event = nullptr;
    TRY(find_event(handle, &event));
    return query(*event);
}

CUresult cuEventSynchronize(CUevent handle)
{
    DRIVER_CALL(context);
    Event *event = nullptr;
    TRY(find_event(handle, &event));
    return synchronize(*event);
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus *status)
{
    STREAM_CALL(handle);
    return capture_status(*stream, status);
}

// Dependencies are not tracked, so none are reported.
#undef cuStreamGetCaptureInfo_v2
extern "C" CUresult cuStreamGetCaptureInfo_v2(CUstream handle, CUstreamCaptureStatus *status,
                                              cuuint64_t *id, CUgraph *graph,
                                              const CUgraphNode **dependencies,
                                              size_t *dependency_count)
{
    STREAM_CALL(handle);
    TRY(capture_status(*stream, status));
    if (*status == CU_STREAM_CAPTURE_STATUS_ACTIVE) {
        put(id, stream->capture->id); // any of these may be null
        put_handle(graph, stream->capture->graph);
        put(dependencies, nullptr);
        put(dependency_count, 0);
    }
    return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
    DRIVER_CALL(init);
    return exchange_capture_mode(reinterpret_cast<int *>(mode));
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode)
{
    STREAM_CALL(handle);
    return begin_capture(*stream, mode);
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph *graph)
{
    STREAM_CALL(handle);
    TRY(put(graph, nullptr));
    return end_capture(*stream, reinterpret_cast<Graph **>(graph));
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph,
                                     unsigned long long /*flags*/)
{
    DRIVER_CALL(live_context);
    return instantiate(graph, reinterpret_cast<Graph **>(executable));
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream handle)
{
    STREAM_CALL(handle);
    return replay(executable, *stream, site.name);
}

CUresult cuGraphDestroy(CUgraph graph)
{
    DRIVER_CALL(init);
    return destroy_graph(graph);
}

CUresult cuGraphExecDestroy(CUgraphExec executable)
{
    DRIVER_CALL(init);
    return destroy_graph(executable);
}

CUresult cuUserObjectCreate(CUuserObject *object, void *subject, CUhostFn destroy, unsigned count,
                            unsigned flags)
{
    DRIVER_CALL(init);
    return create_user_object(reinterpret_cast<void **>(object), subject, destroy, count, flags);
}

CUresult cuUserObjectRelease(CUuserObject object, unsigned count)
{
    DRIVER_CALL(init);
    return release_user_object(object, count);
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned count, unsigned flags)
{
    DRIVER_CALL(init);
    return retain_in_graph(graph, object, count, flags);
}
