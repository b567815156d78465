// Allocation, pointer queries and copies.
#include "../core/memory.h"

#include <algorithm>
#include <cstring>

#include "../core/copies.h"
#include "driver.h"

using namespace sim;

namespace
{

// Fresh device memory is not zero on hardware. Spoiling all of a huge block would be slow.
constexpr size_t spoiled_bytes = 1 * 1024 * 1024;

// A null region stands for pageable memory, for which every attribute is zero.
CUresult pointer_attribute(void *data, CUpointer_attribute which, const Region *region,
                           CUdeviceptr pointer)
{
    const bool known = region != nullptr;
    const bool on_host = known && region->kind != Memory::device;
    const bool reachable =
        known && (thread.context == nullptr || region->is_reachable_from(*thread.context));
    const size_t offset = known ? region->offset_of(pointer) : 0;
    const unsigned type = on_host ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
    switch (which) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
        return put_handle(static_cast<CUcontext *>(data), known ? region->device : nullptr);
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        return put(static_cast<unsigned *>(data), known ? type : 0);
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
        return put(static_cast<CUdeviceptr *>(data),
                   reachable ? region->on_device().begin + offset : 0);
    case CU_POINTER_ATTRIBUTE_HOST_POINTER:
        return put(static_cast<char **>(data), on_host ? region->host + offset : nullptr);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
        return put(static_cast<unsigned *>(data), known && region->managed ? 1 : 0);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        return put(static_cast<int *>(data), known ? region->device->ordinal : CU_DEVICE_INVALID);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
        return put(static_cast<CUdeviceptr *>(data), known ? pointer - offset : 0);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
        return put(static_cast<size_t *>(data), known ? region->size : 0);
    default:
        return CUDA_ERROR_INVALID_VALUE;
    }
}

} // namespace

CUresult cuMemGetInfo(size_t *free, size_t *total)
{
    DRIVER_CALL(live_context);
    put(free, free_memory(*thread.context)); // either may be null
    put(total, state.settings.memory);
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes)
{
    DRIVER_CALL(live_context);
    void *pointer = nullptr;
    TRY(put(address, 0));
    TRY(allocate(*thread.context, Memory::device, bytes, &pointer));
    memset(pointer, 0xa5, std::min(bytes, spoiled_bytes));
    return put(address, reinterpret_cast<CUdeviceptr>(pointer));
}

CUresult cuMemAllocManaged(CUdeviceptr *address, size_t bytes, unsigned /*flags*/)
{
    DRIVER_CALL(live_context);
    return allocate_managed(*thread.context, bytes, reinterpret_cast<void **>(address));
}

CUresult cuMemFree(CUdeviceptr address)
{
    DRIVER_CALL(live_context);
    return address == 0 ? CUDA_SUCCESS : release(Memory::device, as_pointer(address));
}

CUresult cuMemHostAlloc(void **pointer, size_t bytes, unsigned /*flags*/)
{
    DRIVER_CALL(live_context);
    return allocate(*thread.context, Memory::pinned, bytes, pointer);
}

CUresult cuMemFreeHost(void *pointer)
{
    DRIVER_CALL(live_context);
    return release(Memory::pinned, pointer);
}

CUresult cuMemHostRegister(void *pointer, size_t bytes, unsigned flags)
{
    DRIVER_CALL(live_context);
    constexpr unsigned known = CU_MEMHOSTREGISTER_PORTABLE + CU_MEMHOSTREGISTER_DEVICEMAP;
    if ((flags & ~known) != 0) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    return register_host(*thread.context, pointer, bytes,
                         (flags & CU_MEMHOSTREGISTER_DEVICEMAP) != 0);
}

CUresult cuMemHostUnregister(void *pointer)
{
    DRIVER_CALL(live_context);
    return release(Memory::registered, pointer);
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr *address, void *host, unsigned flags)
{
    DRIVER_CALL(live_context);
    void *pointer = nullptr;
    TRY(flags != 0 ? CUDA_ERROR_INVALID_VALUE : device_pointer(host, &pointer));
    return put(address, reinterpret_cast<CUdeviceptr>(pointer));
}

CUresult cuMemGetAddressRange(CUdeviceptr *base, size_t *bytes, CUdeviceptr address)
{
    DRIVER_CALL(context);
    const Region *region = find_region(address);
    if (region == nullptr) {
        return CUDA_ERROR_NOT_FOUND;
    }
    put(base, address - region->offset_of(address)); // either may be null
    put(bytes, region->size);
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *data, CUpointer_attribute which, CUdeviceptr pointer)
{
    DRIVER_CALL(init);
    const Region *region = find_region(pointer);
    if (region == nullptr ||
        (which == CU_POINTER_ATTRIBUTE_HOST_POINTER && region->kind == Memory::device)) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    return pointer_attribute(data, which, region, pointer);
}

// Unlike the singular form, this succeeds on a pointer that CUDA does not know.
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *which, void **data,
                                CUdeviceptr pointer)
{
    DRIVER_CALL(init);
    if (count == 0 || which == nullptr || data == nullptr) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    for (unsigned index = 0; index < count; index++) {
        TRY(pointer_attribute(data[index], which[index], find_region(pointer), pointer));
    }
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t bytes)
{
    DRIVER_CALL(live_context);
    return copy(nullptr,
                {site.name, flat(as_pointer(to), from, bytes), Side::device, Side::host, false});
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream)
{
    DRIVER_CALL(live_context);
    return copy(stream,
                {site.name, flat(as_pointer(to), from, bytes), Side::device, Side::host, true});
}

CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t bytes)
{
    DRIVER_CALL(live_context);
    return copy(nullptr,
                {site.name, flat(to, as_pointer(from), bytes), Side::host, Side::device, false});
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream)
{
    DRIVER_CALL(live_context);
    return copy(stream,
                {site.name, flat(to, as_pointer(from), bytes), Side::host, Side::device, true});
}

CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t bytes)
{
    DRIVER_CALL(live_context);
    return copy(nullptr, {site.name, flat(as_pointer(to), as_pointer(from), bytes), Side::device,
                          Side::device, false});
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream)
{
    DRIVER_CALL(live_context);
    return copy(stream, {site.name, flat(as_pointer(to), as_pointer(from), bytes), Side::device,
                         Side::device, true});
}

CUresult cuMemsetD8(CUdeviceptr to, unsigned char value, size_t count)
{
    DRIVER_CALL(live_context);
    return fill(nullptr, site.name, as_pointer(to), value, sizeof value, count);
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t count, CUstream stream)
{
    DRIVER_CALL(live_context);
    return fill(stream, site.name, as_pointer(to), value, sizeof value, count);
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream)
{
    DRIVER_CALL(live_context);
    return fill(stream, site.name, as_pointer(to), value, sizeof value, count);
}
