// Streams and events.
#include "runtime.h"

using namespace sim;

namespace
{

template <class Body>
cudaError_t with_event(cudaEvent_t handle, Body body)
{
    return with_driver([&] {
        Event *event = nullptr;
        TRY(find_event(handle, &event));
        return body(*event);
    });
}

} // namespace

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *handle, unsigned flags, int priority)
{
    return with_context([&] {
        *handle = reinterpret_cast<cudaStream_t>(create_stream(*thread.context, flags, priority));
        return *handle != nullptr ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
    });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *handle, unsigned flags)
{
    return cudaStreamCreateWithPriority(handle, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t *handle)
{
    return cudaStreamCreateWithPriority(handle, cudaStreamDefault, 0);
}

cudaError_t cudaStreamDestroy(cudaStream_t handle)
{
    return with_driver([&] { return destroy_stream(handle); });
}

cudaError_t cudaStreamGetPriority(cudaStream_t handle, int *priority)
{
    return with_stream(handle,
                       [&](Stream &stream) { return put_if_wanted(priority, stream.priority); });
}

cudaError_t cudaStreamQuery(cudaStream_t handle)
{
    return with_stream(handle, [](Stream &stream) { return query(stream); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle)
{
    return with_stream(handle, [](Stream &stream) { return synchronize(stream); });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event_handle, unsigned /*flags*/)
{
    return with_stream(handle, [&](Stream &stream) {
        Event *event = nullptr;
        TRY(find_event(event_handle, &event));
        return wait_for(stream, *event);
    });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *handle, unsigned flags)
{
    return with_context(
        [&] { return create_event(*thread.context, flags, reinterpret_cast<Event **>(handle)); });
}

cudaError_t cudaEventCreate(cudaEvent_t *handle)
{
    return cudaEventCreateWithFlags(handle, cudaEventDefault);
}

cudaError_t cudaEventDestroy(cudaEvent_t handle)
{
    return with_driver([&] { return destroy_event(handle); });
}

cudaError_t cudaEventRecord(cudaEvent_t event_handle, cudaStream_t handle)
{
    return with_stream(handle, [&](Stream &stream) {
        Event *event = nullptr;
        TRY(find_event(event_handle, &event));
        return record(*event, stream);
    });
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags)
{
    return flags == cudaEventRecordDefault ? cudaEventRecord(event, stream)
                                           : report(CUDA_ERROR_NOT_SUPPORTED);
}

cudaError_t cudaEventQuery(cudaEvent_t handle)
{
    return with_event(handle, [](Event &event) { return query(event); });
}

cudaError_t cudaEventSynchronize(cudaEvent_t handle)
{
    return with_event(handle, [](Event &event) { return synchronize(event); });
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end)
{
    return with_event(start, [&](Event &first) {
        Event *last = nullptr;
        TRY(find_event(end, &last));
        return elapsed(first, *last, milliseconds);
    });
}
