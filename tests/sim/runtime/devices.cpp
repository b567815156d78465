// Start-up, errors and devices.
#include <dlfcn.h>

#include <atomic>
#include <string>

#include "../core/identity.h"
#include "runtime.h"

namespace sim
{

__thread cudaError_t last_error;

namespace
{

std::atomic<bool> started{false};
__thread int chosen_device;

void *driver_library()
{
    static void *const library = dlopen("libcuda.so.1", RTLD_LAZY);
    return library;
}

void bind(Device &device)
{
    if (!device.retained_by_runtime || device.context_id == 0) {
        device.retained_by_runtime = true;
        retain_context(device);
    }
    thread.context = &device;
}

template <class Field>
void read_attribute(const Device &device, int which, Field &field)
{
    int value = 0;
    attribute(device, which, &value);
    field = static_cast<Field>(value);
}

void describe(const Device &device, cudaDeviceProp &out)
{
    out = {};
    copy_text(device_name, out.name, sizeof out.name);
    out.uuid = uuid(device);
    out.totalGlobalMem = state.settings.memory;
    const auto read = [&](cudaDeviceAttr which, auto &field) {
        read_attribute(device, which, field);
    };
    read(cudaDevAttrComputeCapabilityMajor, out.major);
    read(cudaDevAttrComputeCapabilityMinor, out.minor);
    read(cudaDevAttrMaxSharedMemoryPerBlock, out.sharedMemPerBlock);
    read(cudaDevAttrMaxSharedMemoryPerBlockOptin, out.sharedMemPerBlockOptin);
    read(cudaDevAttrMaxSharedMemoryPerMultiprocessor, out.sharedMemPerMultiprocessor);
    read(cudaDevAttrMaxRegistersPerBlock, out.regsPerBlock);
    read(cudaDevAttrMaxRegistersPerMultiprocessor, out.regsPerMultiprocessor);
    read(cudaDevAttrWarpSize, out.warpSize);
    read(cudaDevAttrMaxPitch, out.memPitch);
    read(cudaDevAttrMaxThreadsPerBlock, out.maxThreadsPerBlock);
    read(cudaDevAttrMaxBlockDimX, out.maxThreadsDim[0]);
    read(cudaDevAttrMaxBlockDimY, out.maxThreadsDim[1]);
    read(cudaDevAttrMaxBlockDimZ, out.maxThreadsDim[2]);
    read(cudaDevAttrMaxGridDimX, out.maxGridSize[0]);
    read(cudaDevAttrMaxGridDimY, out.maxGridSize[1]);
    read(cudaDevAttrMaxGridDimZ, out.maxGridSize[2]);
    read(cudaDevAttrTotalConstantMemory, out.totalConstMem);
    read(cudaDevAttrTextureAlignment, out.textureAlignment);
    read(cudaDevAttrMultiProcessorCount, out.multiProcessorCount);
    read(cudaDevAttrMaxThreadsPerMultiProcessor, out.maxThreadsPerMultiProcessor);
    read(cudaDevAttrMaxBlocksPerMultiprocessor, out.maxBlocksPerMultiProcessor);
    read(cudaDevAttrCanMapHostMemory, out.canMapHostMemory);
    read(cudaDevAttrConcurrentKernels, out.concurrentKernels);
    read(cudaDevAttrEccEnabled, out.ECCEnabled);
    read(cudaDevAttrPciBusId, out.pciBusID);
    read(cudaDevAttrUnifiedAddressing, out.unifiedAddressing);
    read(cudaDevAttrGlobalMemoryBusWidth, out.memoryBusWidth);
    read(cudaDevAttrL2CacheSize, out.l2CacheSize);
    read(cudaDevAttrStreamPrioritiesSupported, out.streamPrioritiesSupported);
    read(cudaDevAttrCooperativeLaunch, out.cooperativeLaunch);
}

template <class Body>
cudaError_t with_device(int ordinal, Body body)
{
    return with_driver([&] {
        Device *device = nullptr;
        TRY(find_device(ordinal, &device));
        return body(*device);
    });
}

} // namespace

CUresult start_runtime()
{
    if (started.load(std::memory_order_acquire)) {
        return state.forked ? CUDA_ERROR_NOT_INITIALIZED : CUDA_SUCCESS;
    }
    const bool has_driver = driver_library() != nullptr;
    const Lock lock;
    if (!has_driver || state.settings.driver_version / 1000 < CUDART_VERSION / 1000) {
        return static_cast<CUresult>(cudaErrorInsufficientDriver);
    }
    TRY(initialise());
    started.store(true, std::memory_order_release);
    return CUDA_SUCCESS;
}

CUresult bind_context()
{
    Device *device = thread.context;
    if (device == nullptr) {
        TRY(find_device(chosen_device, &device));
    }
    bind(*device);
    return CUDA_SUCCESS;
}

void *driver_symbol(const char *name)
{
    if (driver_library() == nullptr) {
        return nullptr;
    }
    void *newer = dlsym(driver_library(), (std::string(name) + "_v2").c_str());
    return newer != nullptr ? newer : dlsym(driver_library(), name);
}

} // namespace sim

using namespace sim;

cudaError_t cudaGetLastError()
{
    const cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

cudaError_t cudaPeekAtLastError()
{
    return last_error;
}

cudaError_t cudaRuntimeGetVersion(int *version)
{
    return report(put_if_wanted(version, CUDART_VERSION));
}

cudaError_t cudaDriverGetVersion(int *version)
{
    const bool has_driver = driver_library() != nullptr;
    const Lock lock;
    *version = has_driver ? static_cast<int>(state.settings.driver_version) : 0;
    return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function,
                                             unsigned /*version*/, unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult *found)
{
    if (const CUresult failure = start_runtime()) {
        return report(failure);
    }
    *function = driver_symbol(name);
    return report(put_if_wanted(found, *function != nullptr ? cudaDriverEntryPointSuccess
                                                            : cudaDriverEntryPointSymbolNotFound));
}

cudaError_t cudaGetDriverEntryPoint(const char *name, void **function, unsigned long long flags,
                                    cudaDriverEntryPointQueryResult *found)
{
    return cudaGetDriverEntryPointByVersion(name, function, CUDART_VERSION, flags, found);
}

cudaError_t cudaGetDeviceCount(int *count)
{
    return with_driver(
        [&] { return put_if_wanted(count, static_cast<int>(state.visible.size())); });
}

// PyTorch asks several times for each op, so this takes no lock.
cudaError_t cudaGetDevice(int *ordinal)
{
    if (const CUresult failure = start_runtime()) {
        return report(failure);
    }
    *ordinal = thread.context != nullptr ? thread.context->ordinal : chosen_device;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int ordinal)
{
    return with_device(ordinal, [&](Device &device) {
        chosen_device = ordinal;
        bind(device);
        return CUDA_SUCCESS;
    });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int ordinal)
{
    return with_device(ordinal, [&](Device &device) {
        describe(device, *properties);
        return CUDA_SUCCESS;
    });
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr which, int ordinal)
{
    return with_device(ordinal, [&](Device &device) { return attribute(device, which, value); });
}

cudaError_t cudaDeviceGetPCIBusId(char *id, int size, int ordinal)
{
    return with_device(ordinal,
                       [&](Device &device) { return copy_text(pci_bus_id(device), id, size); });
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int ordinal, int /*peer*/)
{
    return with_device(ordinal, [&](Device &) { return put_if_wanted(can, 0); });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest)
{
    return with_context([&] {
        put_if_wanted(least, 0);
        return put_if_wanted(greatest, greatest_priority);
    });
}

cudaError_t cudaDeviceSynchronize()
{
    return with_context([] { return synchronize(*thread.context); });
}

cudaError_t cudaDeviceReset()
{
    return with_driver([] {
        TRY(bind_context());
        destroy_context(*thread.context);
        return CUDA_SUCCESS;
    });
}
