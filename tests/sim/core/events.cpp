// An event is a position in a stream.
#include <ctime>
#include <utility>

#include "capture.h"
#include "pool.h"
#include "streams.h"

namespace sim
{

namespace
{

auto &events = *new Pool<Event, 1U << 22U>;

double now_in_milliseconds()
{
    timespec now{};
    clock_gettime(CLOCK_MONOTONIC, &now);
    return static_cast<double>(now.tv_sec) * 1e3 + static_cast<double>(now.tv_nsec) / 1e6;
}

bool is_complete(const Event &event)
{
    return event.stream == nullptr || event.stream->completed >= event.position;
}

} // namespace

CUresult create_event(Device &device, unsigned flags, Event **event)
{
    constexpr unsigned known =
        CU_EVENT_BLOCKING_SYNC + CU_EVENT_DISABLE_TIMING + CU_EVENT_INTERPROCESS;
    if (event == nullptr || (flags & ~known) != 0) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    Event *created = events.take();
    if (created == nullptr) {
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    *created = {true, false, &device, flags, nullptr, 0, 0, 0};
    *event = created;
    return CUDA_SUCCESS;
}

CUresult destroy_event(const void *handle)
{
    Event *event = events.find(handle);
    if (event == nullptr) {
        return CUDA_ERROR_INVALID_HANDLE;
    }
    events.give_back(event);
    return event->device->error;
}

void destroy_events(Device &device)
{
    for (Event &event : events) {
        if (event.alive && event.device == &device) {
            events.give_back(&event);
        }
    }
}

CUresult find_event(const void *handle, Event **event)
{
    *event = events.find(handle);
    return *event == nullptr ? CUDA_ERROR_INVALID_HANDLE : (*event)->device->error;
}

CUresult record(Event &event, Stream &stream)
{
    if (event.device != stream.device) {
        return CUDA_ERROR_INVALID_HANDLE;
    }
    if (open_captures != 0) {
        TRY(refuse_use(stream));
        if (stream.capture != nullptr) {
            record_in_capture(event, stream);
            return CUDA_SUCCESS;
        }
    }
    follow_implicitly(stream);
    if (stream.device->hung) {
        enqueue(stream, {}); // so that even an idle stream does not reach the event
    }
    event.stream = &stream;
    event.position = stream.issued;
    event.capture_id = 0;
    event.polled = false;
    if ((event.flags & CU_EVENT_DISABLE_TIMING) == 0) {
        event.milliseconds = now_in_milliseconds();
    }
    return CUDA_SUCCESS;
}

CUresult wait_for(Stream &stream, const Event &event)
{
    TRY(refuse_use(stream));
    if (event.capture_id != 0) {
        return join_capture(stream, event);
    }
    if (is_complete(event)) {
        return CUDA_SUCCESS;
    }
    if (stream.capture != nullptr) {
        return spoil(*stream.capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
    }
    enqueue(stream, {Item::Kind::wait, CUDA_SUCCESS, event.stream, event.position, 0});
    return CUDA_SUCCESS;
}

CUresult query(Event &event)
{
    TRY(refuse_wait(event));
    state.counts.syncs++;
    return is_complete(event)
               ? CUDA_SUCCESS
               : poll(*event.stream, event.position, std::exchange(event.polled, true));
}

CUresult synchronize(Event &event)
{
    TRY(refuse_wait(event));
    state.counts.syncs++;
    return is_complete(event) ? CUDA_SUCCESS : wait_until(*event.stream, event.position);
}

CUresult elapsed(const Event &start, const Event &end, float *milliseconds)
{
    if (start.stream == nullptr || end.stream == nullptr ||
        ((start.flags | end.flags) & CU_EVENT_DISABLE_TIMING) != 0) {
        return CUDA_ERROR_INVALID_HANDLE;
    }
    if (!is_complete(start) || !is_complete(end)) {
        return CUDA_ERROR_NOT_READY;
    }
    *milliseconds = static_cast<float>(end.milliseconds - start.milliseconds);
    return CUDA_SUCCESS;
}

} // namespace sim
