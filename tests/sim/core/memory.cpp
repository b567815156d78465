#include "memory.h"

#include <unistd.h>

#include <map>

#include "capture.h"
#include "pool.h"
#include "streams.h"

namespace sim
{

namespace
{

// An unused tail keeps an overrun from landing in the next allocation.
constexpr size_t gap_bytes = 4096;

// Registered memory is listed under both of its addresses.
std::map<uintptr_t, Region> &regions = *new std::map<uintptr_t, Region>;
const Region *last_found = nullptr;

CUresult add_region(Device &device, Memory kind, size_t size, char **address)
{
    char *pages = map_pages(size + gap_bytes);
    if (pages == nullptr) {
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    const Region region{kind, &device, size, pages, pages, nullptr, true};
    regions[region.on_device().begin] = region;
    device.allocated += kind == Memory::device ? size : 0;
    *address = pages;
    return CUDA_SUCCESS;
}

void remove(const Region region)
{
    last_found = nullptr;
    regions.erase(region.on_host().begin);
    regions.erase(region.on_device().begin);
    munmap(region.address, region.size + gap_bytes);
    if (region.kind == Memory::registered) {
        munmap(region.unpublished, region.size * sizeof(uint32_t));
    } else if (region.kind == Memory::device) {
        region.device->allocated -= region.size;
    }
}

bool overlaps_a_region(uintptr_t begin, size_t size)
{
    const auto next = regions.lower_bound(begin);
    return find_region(begin) != nullptr || (next != regions.end() && next->first - begin < size);
}

bool is_mapped(char *pointer, size_t size)
{
    const size_t into_page = reinterpret_cast<uintptr_t>(pointer) % sysconf(_SC_PAGESIZE);
    return msync(pointer - into_page, size + into_page, MS_ASYNC) == 0;
}

} // namespace

const Region *find_region(uintptr_t pointer)
{
    if (last_found != nullptr && last_found->on_device().holds(pointer, 1)) {
        return last_found;
    }
    auto entry = regions.upper_bound(pointer);
    if (entry == regions.begin()) {
        return nullptr;
    }
    --entry;
    if (pointer - entry->first >= entry->second.size) {
        return nullptr;
    }
    last_found = &entry->second;
    return last_found;
}

size_t free_memory(const Device &device)
{
    const auto total = static_cast<size_t>(state.settings.memory);
    return total > device.allocated ? total - device.allocated : 0;
}

CUresult allocate(Device &device, Memory kind, size_t size, void **pointer)
{
    if (pointer == nullptr || size == 0) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    TRY(refuse_unsafe_call());
    if (size > (kind == Memory::device ? free_memory(device) : SIZE_MAX - gap_bytes)) {
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    TRY(add_region(device, kind, size, reinterpret_cast<char **>(pointer)));
    state.counts.allocations++;
    return CUDA_SUCCESS;
}

CUresult allocate_managed(Device &device, size_t size, void **pointer)
{
    TRY(allocate(device, Memory::device, size, pointer));
    regions[reinterpret_cast<uintptr_t>(*pointer)].managed = true;
    return CUDA_SUCCESS;
}

CUresult map_variables(Device &device, size_t size, char **variables)
{
    return add_region(device, Memory::device, size, variables);
}

void unmap_variables(const char *variables)
{
    remove(*find_region(reinterpret_cast<uintptr_t>(variables)));
}

CUresult register_host(Device &device, void *pointer, size_t size, bool mapped)
{
    char *host = static_cast<char *>(pointer);
    if (host == nullptr || size == 0 || !is_mapped(host, size)) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    TRY(refuse_unsafe_call());
    if (overlaps_a_region(reinterpret_cast<uintptr_t>(host), size)) {
        return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    }
    char *copy = map_pages(size + gap_bytes);
    auto *unpublished = reinterpret_cast<uint32_t *>(map_pages(size * sizeof(uint32_t)));
    if (copy == nullptr || unpublished == nullptr) {
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    const Region region{Memory::registered, &device, size, host, copy, unpublished, mapped};
    regions[region.on_host().begin] = region;
    regions[region.on_device().begin] = region;
    state.counts.allocations++;
    return CUDA_SUCCESS;
}

CUresult release(Memory kind, void *pointer)
{
    TRY(refuse_unsafe_call());
    const Region *region = find_region(reinterpret_cast<uintptr_t>(pointer));
    if (region == nullptr || region->kind != kind || region->host != pointer) {
        return kind == Memory::registered ? CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED
                                          : CUDA_ERROR_INVALID_VALUE;
    }
    Device &owner = *region->device;
    state.counts.syncs++;
    // Any device may have a copy to or from this memory in its queue.
    settle();
    for (Device *device : state.visible) {
        if (device == &owner || kind != Memory::device) {
            drain(*device);
        }
    }
    // Looked up again, because a wait gives up the lock.
    region = find_region(reinterpret_cast<uintptr_t>(pointer));
    if (region != nullptr) {
        remove(*region);
    }
    return owner.error;
}

CUresult device_pointer(void *host, void **address)
{
    const auto pointer = reinterpret_cast<uintptr_t>(host);
    const Region *region = find_region(pointer);
    if (address == nullptr || region == nullptr || region->kind == Memory::device ||
        !region->mapped || !region->on_host().holds(pointer, 1)) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    *address = region->address + region->offset_of(pointer);
    return CUDA_SUCCESS;
}

void free_regions(Device &device)
{
    std::vector<Region> owned;
    for (const auto &[begin, region] : regions) {
        if (region.device == &device && begin == region.on_device().begin) {
            owned.push_back(region);
        }
    }
    if (owned.empty()) {
        return;
    }
    for (Device *other : state.visible) {
        drain(*other);
    }
    for (const Region &region : owned) {
        remove(region);
    }
}

} // namespace sim
