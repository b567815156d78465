// Allocation and copies.
#include "../core/memory.h"

#include "../core/copies.h"
#include "runtime.h"

using namespace sim;

namespace
{

cudaError_t copy_as(const char *name, const Transfer &transfer, cudaMemcpyKind kind,
                    cudaStream_t stream, bool is_async)
{
    // The runtime looks at the pointers, and only checks that a claimed device side is one.
    const bool to_device = kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice;
    const bool from_device = kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice;
    return with_context([&] {
        return copy(stream, {name, transfer, to_device ? Side::device : Side::either,
                             from_device ? Side::device : Side::either, is_async});
    });
}

cudaError_t allocate_or_null(Memory kind, void **pointer, size_t bytes)
{
    return with_context([&] {
        return bytes == 0 ? put_if_wanted(pointer, nullptr)
                          : allocate(*thread.context, kind, bytes, pointer);
    });
}

cudaError_t release_or_null(Memory kind, void *pointer)
{
    return with_context([&] { return pointer == nullptr ? CUDA_SUCCESS : release(kind, pointer); });
}

} // namespace

cudaError_t cudaMalloc(void **pointer, size_t bytes)
{
    return allocate_or_null(Memory::device, pointer, bytes);
}

cudaError_t cudaFree(void *pointer)
{
    return release_or_null(Memory::device, pointer);
}

cudaError_t cudaHostAlloc(void **pointer, size_t bytes, unsigned /*flags*/)
{
    return allocate_or_null(Memory::pinned, pointer, bytes);
}

cudaError_t cudaMallocHost(void **pointer, size_t bytes)
{
    return allocate_or_null(Memory::pinned, pointer, bytes);
}

cudaError_t cudaFreeHost(void *pointer)
{
    return release_or_null(Memory::pinned, pointer);
}

cudaError_t cudaHostRegister(void *pointer, size_t bytes, unsigned /*flags*/)
{
    return with_context([&] { return register_host(*thread.context, pointer, bytes, true); });
}

cudaError_t cudaHostUnregister(void *pointer)
{
    return with_context([&] { return release(Memory::registered, pointer); });
}

cudaError_t cudaHostGetDevicePointer(void **address, void *host, unsigned /*flags*/)
{
    return with_context([&] { return device_pointer(host, address); });
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total)
{
    return with_context([&] {
        put_if_wanted(free, free_memory(*thread.context));
        return put_if_wanted(total, state.settings.memory);
    });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *pointer)
{
    return with_driver([&] {
        const auto address = reinterpret_cast<uintptr_t>(pointer);
        *attributes = {};
        attributes->device = cudaInvalidDeviceId;
        if (const Region *region = find_region(address)) {
            const bool on_device = region->kind == Memory::device;
            attributes->type = on_device ? cudaMemoryTypeDevice : cudaMemoryTypeHost;
            attributes->device = region->device->ordinal;
            attributes->devicePointer = region->address + region->offset_of(address);
            attributes->hostPointer =
                on_device ? nullptr : region->host + region->offset_of(address);
        }
        return CUDA_SUCCESS;
    });
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, cudaMemcpyKind kind)
{
    return copy_as("cudaMemcpy", flat(to, from, bytes), kind, nullptr, false);
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream)
{
    return copy_as("cudaMemcpyAsync", flat(to, from, bytes), kind, stream, true);
}

cudaError_t cudaMemcpyPeerAsync(void *to, int /*to_device*/, const void *from, int /*from_device*/,
                                size_t bytes, cudaStream_t stream)
{
    return copy_as("cudaMemcpyPeerAsync", flat(to, from, bytes), cudaMemcpyDeviceToDevice, stream,
                   true);
}

cudaError_t cudaMemcpy2DAsync(void *to, size_t to_pitch, const void *from, size_t from_pitch,
                              size_t width, size_t rows, cudaMemcpyKind kind, cudaStream_t stream)
{
    const Transfer transfer{static_cast<char *>(to),
                            static_cast<const char *>(from),
                            width,
                            rows,
                            to_pitch,
                            from_pitch};
    return copy_as("cudaMemcpy2DAsync", transfer, kind, stream, true);
}

cudaError_t cudaMemset(void *to, int value, size_t bytes)
{
    return with_context([&] { return fill(nullptr, "cudaMemset", to, value, 1, bytes); });
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t bytes, cudaStream_t stream)
{
    return with_context([&] { return fill(stream, "cudaMemsetAsync", to, value, 1, bytes); });
}
