#include "copies.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "launches.h"
#include "memory.h"

namespace sim
{

namespace
{

// A larger pageable source is copied to the device at once, to keep queued work small.
constexpr size_t staging_limit = 64 * 1024;

enum class Place : uint8_t { pageable, pinned, device };

// Also turns the device address of registered memory into its host address.
template <class Byte>
CUresult locate(Byte **pointer, size_t extent, Side side, Place *place)
{
    const auto address = reinterpret_cast<uintptr_t>(*pointer);
    const Region *region = find_region(address);
    if (region == nullptr) {
        *place = Place::pageable;
        return side == Side::device || address == 0 ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
    }
    *place = region->kind == Memory::device ? Place::device : Place::pinned;
    if (extent > region->size - region->offset_of(address) ||
        (side == Side::host && *place == Place::device)) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    *pointer = region->host + region->offset_of(address);
    return CUDA_SUCCESS;
}

void stage_source(Work &work)
{
    Transfer &transfer = work.transfer;
    work.data.assign(transfer.from,
                     transfer.from + transfer.from_pitch * (transfer.rows - 1) + transfer.width);
    transfer.from = work.data.data();
}

} // namespace

CUresult copy(const void *stream, const CopyRequest &request)
{
    Stream *queue = nullptr;
    TRY(find_stream(stream, &queue));
    Transfer transfer = request.transfer;
    if (transfer.width == 0 || transfer.rows == 0) {
        return CUDA_SUCCESS;
    }
    const size_t to_extent = transfer.to_pitch * (transfer.rows - 1) + transfer.width;
    const size_t from_extent = transfer.from_pitch * (transfer.rows - 1) + transfer.width;
    Place to{};
    Place from{};
    TRY(locate(&transfer.to, to_extent, request.to, &to));
    TRY(locate(&transfer.from, from_extent, request.from, &from));

    if (thread.readback != nullptr && from == Place::device && to != Place::device) {
        settle();
        memcpy(const_cast<char *>(transfer.from), std::exchange(thread.readback, nullptr),
               std::min(transfer.width, sizeof(int32_t)));
    }
    Work *work = new_work(from == Place::pinned ? Work::Kind::copy_from_host : Work::Kind::copy);
    if (to != Place::device) {
        work->kind = Work::Kind::copy_to_host;
    }
    work->transfer = transfer;
    work->needs = {to == Place::pageable ? nullptr : transfer.to,
                   from == Place::pageable ? nullptr : transfer.from};
    const bool captured = queue->capture != nullptr;
    // The caller may reuse pageable memory as soon as this returns.
    const bool source_is_lent = from == Place::pageable && !captured;
    if (source_is_lent && from_extent <= staging_limit) {
        stage_source(*work);
    }
    TRY(launch(*queue, Launch::copy, request.name, work));
    const bool waits = request.is_async ? to == Place::pageable && !captured
                                        : to != Place::device || from != Place::device;
    if (waits) {
        const CUresult result = synchronize(*queue);
        if (result != CUDA_SUCCESS && queue->device->error == CUDA_SUCCESS) {
            wait_until(*queue, queue->issued); // refused, but the copy must not outlive its buffer
        }
        return result;
    }
    if (source_is_lent && from_extent > staging_limit) {
        settle();
    }
    return CUDA_SUCCESS;
}

CUresult fill(const void *stream, const char *name, void *to, uint32_t pattern, size_t width,
              size_t count)
{
    Stream *queue = nullptr;
    TRY(find_stream(stream, &queue));
    if (count == 0) {
        return CUDA_SUCCESS;
    }
    char *target = static_cast<char *>(to);
    Place place{};
    TRY(locate(&target, width * count, Side::device, &place));
    if (reinterpret_cast<uintptr_t>(target) % width != 0) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    Work *work = new_work(Work::Kind::fill);
    const char *bytes = reinterpret_cast<const char *>(&pattern);
    work->data.assign(bytes, bytes + width);
    work->transfer = flat(target, nullptr, width * count);
    work->needs = {target, nullptr};
    return launch(*queue, Launch::memset, name, work);
}

bool needs_freed_memory(const Work &work)
{
    return std::any_of(work.needs.begin(), work.needs.end(), [](const char *address) {
        return address != nullptr && find_region(reinterpret_cast<uintptr_t>(address)) == nullptr;
    });
}

} // namespace sim
