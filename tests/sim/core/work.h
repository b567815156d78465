// Queued work that changes memory. It has two moments: it is *applied* to device memory when
// something needs the result, and *published* to host memory when its stream reaches it.
#pragma once

#include "../device/abi.h"
#include "state.h"
#include "user_objects.h"

namespace sim
{

struct Function;

// Up to eight bytes that a kernel stored to registered memory.
struct HeldStore {
    char *host;
    const char *on_device;
    uint32_t *unpublished;
    size_t size;
    uint64_t value;
};

struct Transfer {
    char *to;
    const char *from;
    size_t width, rows, to_pitch, from_pitch;
};

struct Work {
    enum class Kind : uint8_t { kernel, fill, copy, copy_to_host, copy_from_host };

    Kind kind = Kind::kernel;
    bool applied = false;
    CUresult fault = CUDA_SUCCESS;
    std::vector<char> data; // a kernel's parameter, a fill's pattern, or a copy's staged bytes

    Transfer transfer{};
    // An address in each allocation of CUDA's that the transfer needs, or null.
    std::array<const char *, 2> needs{};

    const Function *function = nullptr;
    Dim grid{}, block{};
    size_t shared_bytes = 0;
    std::vector<HeldStore> stores;
    std::string printed, errors; // shown on stdout and stderr when the stream reaches it

    std::vector<UserReference> user_objects; // of the replay that this ends

    Work *previous = nullptr, *next = nullptr;
};

// A spare object, whose vectors keep their capacity so that a launch does not allocate.
Work *new_work(Work::Kind kind);
void schedule(Work &work);
// Applies and publishes it; returns the fault it met.
CUresult finish(Work &work);
void discard(Work *work);
// Applies everything scheduled, on every stream, in the order of issue.
void settle();

} // namespace sim
