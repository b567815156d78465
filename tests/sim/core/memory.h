// Device allocations and pinned host memory. Both are ordinary pages of this process.
#pragma once

#include "../device/abi.h"
#include "state.h"

namespace sim
{

enum class Memory : uint8_t { device, pinned, registered };

struct Region {
    Memory kind;
    Device *device;
    size_t size;
    char *host; // where the bytes are
    // What a kernel uses. For registered memory it is a separate copy, so that a kernel's stores
    // can be held back from the host.
    char *address;
    uint32_t *unpublished; // registered memory: for each byte, the stores held back
    bool mapped;
    bool managed = false; // device memory that every GPU can reach

    bool is_reachable_from(const Device &user) const
    {
        return kind != Memory::device || managed || device == &user || user.peers[device->ordinal];
    }
    Span on_device() const
    {
        return {reinterpret_cast<uintptr_t>(address), size};
    }
    Span on_host() const
    {
        return {reinterpret_cast<uintptr_t>(host), size};
    }
    // Takes either kind of address.
    size_t offset_of(uintptr_t pointer) const
    {
        return pointer - (on_host().holds(pointer, 1) ? on_host() : on_device()).begin;
    }
};

// By device or host address; null for pageable memory.
const Region *find_region(uintptr_t pointer);

CUresult allocate(Device &device, Memory kind, size_t size, void **pointer);
CUresult allocate_managed(Device &device, size_t size, void **pointer);
// Zeroed device memory for a module's variables. It is not counted as an allocation.
CUresult map_variables(Device &device, size_t size, char **variables);
void unmap_variables(const char *variables);
CUresult register_host(Device &device, void *pointer, size_t size, bool mapped);
// Waits for queued work first, as the real calls do.
CUresult release(Memory kind, void *pointer);
CUresult device_pointer(void *host, void **address);
void free_regions(Device &device);
size_t free_memory(const Device &device);

} // namespace sim
