#include "streams.h"

#include <algorithm>
#include <utility>

#include "capture.h"
#include "pool.h"

namespace sim
{

namespace
{

auto &streams = *new Pool<Stream, 1U << 16U>;
uint64_t last_order = 0;

struct PerThreadStream {
    uint64_t context_id;
    Stream *stream;
};

__thread std::array<PerThreadStream, max_devices> per_thread_streams;

Item &item_at(Stream &stream, uint64_t position)
{
    return stream.ring[position % queue_depth];
}

void write_marker(const Item &item)
{
    __atomic_store_n(static_cast<uint32_t *>(item.target), static_cast<uint32_t>(item.value),
                     __ATOMIC_RELEASE);
}

void overshoot(Stream &stream)
{
    int64_t left = overshoot_replay(stream, state.settings.overshoot);
    for (uint64_t at = stream.completed; at < stream.issued && left > 0; at++) {
        if (item_at(stream, at).kind == Item::Kind::marker) {
            write_marker(item_at(stream, at));
            left--;
        }
    }
}

// Completes items up to a position. False if a hang is in the way.
bool advance(Stream &stream, uint64_t position)
{
    while (stream.completed < position) {
        if (stream.device->hung || stream.completed >= stream.hangs_at) {
            return false;
        }
        const Item item = item_at(stream, stream.completed);
        if (item.kind == Item::Kind::wait) {
            if (!advance(*static_cast<Stream *>(item.target), item.value)) {
                return false;
            }
            // A fault on the other stream may have emptied this one.
            stream.completed = std::min(stream.completed + 1, stream.issued);
            continue;
        }
        stream.completed++;
        CUresult fault = item.fault;
        if (item.kind == Item::Kind::marker) {
            write_marker(item);
        } else if (auto *work = static_cast<Work *>(item.target)) {
            fault = finish(*work);
            discard(work);
        }
        if (fault != CUDA_SUCCESS) {
            overshoot(stream);
            kill_context(*stream.device, fault, item.order);
        }
    }
    return true;
}

void finish_issued_before(Device &device, uint64_t order)
{
    for (Stream *stream : device.streams) {
        uint64_t position = stream->completed;
        while (position < stream->issued && item_at(*stream, position).order < order) {
            position++;
        }
        advance(*stream, position);
    }
}

bool will_fault(const Item &item)
{
    const auto *work = item.kind == Item::Kind::launch ? static_cast<Work *>(item.target) : nullptr;
    return (work != nullptr ? work->fault : item.fault) != CUDA_SUCCESS;
}

void end_context(Device &device, CUresult error)
{
    if (device.error == CUDA_SUCCESS) {
        device.error = error;
    }
    drop_queues(device);
}

void append(Stream &stream, Item item)
{
    while (stream.issued - stream.completed == queue_depth) {
        wait_until(stream, stream.completed + 1);
    }
    if (stream.device->error != CUDA_SUCCESS) {
        if (item.kind == Item::Kind::launch && item.target != nullptr) {
            discard(static_cast<Work *>(item.target));
        }
        return;
    }
    if (item.kind == Item::Kind::launch && item.target != nullptr) {
        schedule(*static_cast<Work *>(item.target));
    }
    state.may_hold_a_fault |= item.fault != CUDA_SUCCESS;
    item.order = ++last_order;
    item_at(stream, stream.issued++) = item;
}

void follow(Stream &stream, Stream &other)
{
    if (other.completed < other.issued) {
        append(stream, {Item::Kind::wait, CUDA_SUCCESS, &other, other.issued, 0});
    }
}

void remove_finished_streams(Device &device)
{
    const auto is_finished = [](const Stream *stream) {
        return stream->destroyed && stream->completed == stream->issued;
    };
    for (Stream *stream : device.streams) {
        if (is_finished(stream)) {
            streams.give_back(stream);
        }
    }
    for (auto *list : {&device.streams, &device.blocking_streams}) {
        list->erase(std::remove_if(list->begin(), list->end(), is_finished), list->end());
    }
}

Stream *per_thread_stream(Device &device)
{
    PerThreadStream &mine = per_thread_streams[device.ordinal];
    if (mine.context_id != device.context_id) {
        mine = {device.context_id, create_stream(device, CU_STREAM_DEFAULT, 0)};
    }
    return mine.stream;
}

CUresult begin_wait(Stream &stream)
{
    TRY(refuse_wait(stream));
    state.counts.syncs++;
    if (&stream == stream.device->legacy) {
        follow_implicitly(stream);
    }
    return CUDA_SUCCESS;
}

} // namespace

Stream *create_stream(Device &device, unsigned flags, int priority)
{
    static uint64_t last_id = 0;
    Stream *stream = streams.take();
    if (stream == nullptr) {
        return nullptr;
    }
    if (stream->ring == nullptr) {
        stream->ring = reinterpret_cast<Item *>(map_pages(queue_depth * sizeof(Item)));
    }
    stream->destroyed = false;
    stream->device = &device;
    stream->flags = flags;
    stream->priority = priority;
    stream->id = ++last_id;
    stream->hangs_at = never;
    stream->capture = nullptr;
    device.streams.push_back(stream);
    if ((flags & CU_STREAM_NON_BLOCKING) == 0) {
        device.blocking_streams.push_back(stream);
    }
    return stream;
}

Stream *stream_at(const void *handle)
{
    Stream *stream = streams.find(handle);
    return stream != nullptr && !stream->destroyed ? stream : nullptr;
}

CUresult destroy_stream(const void *handle)
{
    Stream *stream = stream_at(handle);
    if (stream == nullptr) {
        return CUDA_ERROR_INVALID_HANDLE;
    }
    stream->destroyed = true;
    remove_finished_streams(*stream->device);
    return stream->device->error;
}

CUresult find_stream(const void *handle, Stream **stream)
{
    if (handle == nullptr || handle == CU_STREAM_LEGACY) {
        *stream = thread.context->legacy;
    } else if (handle == CU_STREAM_PER_THREAD) {
        *stream = per_thread_stream(*thread.context);
    } else {
        *stream = stream_at(handle);
    }
    return *stream == nullptr ? CUDA_ERROR_INVALID_HANDLE : (*stream)->device->error;
}

void follow_implicitly(Stream &stream)
{
    Device &device = *stream.device;
    if (device.blocking_streams.empty()) {
        return;
    }
    if (&stream == device.legacy) {
        for (Stream *other : std::vector<Stream *>(device.blocking_streams)) {
            follow(stream, *other);
        }
    } else if ((stream.flags & CU_STREAM_NON_BLOCKING) == 0) {
        follow(stream, *device.legacy);
    }
}

void enqueue(Stream &stream, Item item)
{
    follow_implicitly(stream);
    append(stream, item);
}

CUresult wait_until(Stream &stream, uint64_t position)
{
    while (!advance(stream, position)) {
        block();
    }
    return stream.device->error;
}

CUresult poll(Stream &stream, uint64_t position, bool seen_before)
{
    if (seen_before) {
        advance(stream, position);
    }
    TRY(stream.device->error);
    return stream.completed >= position ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult query(Stream &stream)
{
    TRY(begin_wait(stream));
    TRY(poll(stream, std::exchange(stream.polled, stream.issued), true));
    return stream.device->hung ? CUDA_ERROR_NOT_READY : poll(stream, stream.issued, false);
}

CUresult synchronize(Stream &stream)
{
    TRY(begin_wait(stream));
    while (stream.device->hung) {
        block();
    }
    return wait_until(stream, stream.issued);
}

// In the order of issue, so that a fault leaves later work on every stream unfinished.
void drain(Device &device)
{
    const uint64_t last = last_order;
    while (device.error == CUDA_SUCCESS) {
        Stream *oldest = nullptr;
        uint64_t oldest_order = last + 1;
        uint64_t runner_up = last + 1;
        bool unfinished = device.hung;
        for (Stream *stream : device.streams) {
            const uint64_t order = stream->completed < stream->issued
                                       ? item_at(*stream, stream->completed).order
                                       : never;
            unfinished |= order <= last;
            if (stream->completed < stream->hangs_at) {
                runner_up = std::min(runner_up, std::max(order, oldest_order));
                oldest = order < oldest_order ? stream : oldest;
                oldest_order = std::min(order, oldest_order);
            }
        }
        if (!unfinished) {
            break;
        }
        bool moved = false;
        while (oldest != nullptr && oldest->completed < oldest->issued &&
               item_at(*oldest, oldest->completed).order < runner_up &&
               advance(*oldest, oldest->completed + 1)) {
            moved = true;
        }
        if (!moved) {
            block();
        }
    }
    remove_finished_streams(device);
}

CUresult synchronize(Device &device)
{
    TRY(refuse_wait(device));
    state.counts.syncs++;
    drain(device);
    return device.error;
}

void drop_queues(Device &device)
{
    for (Stream *stream : device.streams) {
        for (; stream->completed < stream->issued; stream->completed++) {
            const Item &item = item_at(*stream, stream->completed);
            if (item.kind == Item::Kind::launch && item.target != nullptr) {
                discard(static_cast<Work *>(item.target));
            }
        }
        stream->hangs_at = never;
    }
    device.hung = false;
    wake_blocked();
}

void kill_context(Device &device, CUresult error, uint64_t order)
{
    end_context(device, error);
    for (Device *other : state.visible) {
        if (other != &device && other->context_id != 0 && state.settings.spread_faults != 0) {
            finish_issued_before(*other, order);
            end_context(*other, error);
        }
    }
}

void reach_queued_fault()
{
    settle();
    if (!state.may_hold_a_fault) {
        return;
    }
    uint64_t oldest = never;
    for (const Device *device : state.visible) {
        for (Stream *stream : device->streams) {
            for (uint64_t at = stream->completed; at < stream->issued; at++) {
                const Item &item = item_at(*stream, at);
                oldest = will_fault(item) ? std::min(oldest, item.order) : oldest;
            }
        }
    }
    state.may_hold_a_fault = oldest != never;
    if (state.may_hold_a_fault) {
        for (const uint64_t order : {oldest, oldest + 1}) {
            for (Device *device : state.visible) {
                finish_issued_before(*device, order);
            }
        }
    }
}

void destroy_streams_and_events(Device &device)
{
    abandon_captures(device);
    drop_queues(device);
    for (Stream *stream : device.streams) {
        stream->destroyed = true;
    }
    remove_finished_streams(device);
    device.legacy = nullptr;
    destroy_events(device);
}

} // namespace sim
