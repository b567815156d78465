// Streams and events.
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
