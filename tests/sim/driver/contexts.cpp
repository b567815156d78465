// Initialisation, devices and contexts.
#include <utility>

#include "../core/identity.h"
#include "../core/streams.h"
#include "driver.h"

using namespace sim;

namespace
{

CUresult find_context(CUcontext handle, Device **context)
{
    for (Device *device : state.visible) {
        if (static_cast<void *>(device) == handle) {
            *context = device;
            return CUDA_SUCCESS;
        }
    }
    return CUDA_ERROR_INVALID_CONTEXT;
}

// Null stands for the current one.
CUresult find_made_context(CUcontext handle, Device **context)
{
    TRY(find_context(handle != nullptr ? handle : reinterpret_cast<CUcontext>(thread.context),
                     context));
    return (*context)->context_id == 0 ? CUDA_ERROR_CONTEXT_IS_DESTROYED : CUDA_SUCCESS;
}

} // namespace

CUresult cuInit(unsigned flags)
{
    DRIVER_CALL(nothing);
    return flags != 0 ? CUDA_ERROR_INVALID_VALUE : initialise();
}

CUresult cuDriverGetVersion(int *version)
{
    DRIVER_CALL(nothing);
    return put(version, static_cast<int>(state.settings.driver_version));
}

CUresult cuDeviceGetCount(int *count)
{
    DRIVER_CALL(init);
    return put(count, static_cast<int>(state.visible.size()));
}

#define DEVICE_CALL(ordinal)                                                                       \
    DRIVER_CALL(init);                                                                             \
    Device *device = nullptr;                                                                      \
    TRY(find_device(ordinal, &device))

CUresult cuDeviceGet(CUdevice *handle, int ordinal)
{
    DEVICE_CALL(ordinal);
    return put(handle, ordinal);
}

CUresult cuDeviceGetName(char *name, int size, CUdevice ordinal)
{
    DEVICE_CALL(ordinal);
    return copy_text(device_name, name, size);
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice ordinal)
{
    DEVICE_CALL(ordinal);
    return attribute(*device, which, value);
}

#undef cuDeviceGetUuid

extern "C" CUresult cuDeviceGetUuid(CUuuid *id, CUdevice ordinal)
{
    DEVICE_CALL(ordinal);
    return put(id, uuid(*device));
}

CUresult cuDeviceGetUuid_v2(CUuuid *id, CUdevice ordinal)
{
    DEVICE_CALL(ordinal);
    return put(id, uuid(*device));
}

CUresult cuDeviceGetPCIBusId(char *id, int size, CUdevice ordinal)
{
    DEVICE_CALL(ordinal);
    return copy_text(pci_bus_id(*device), id, size);
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice ordinal)
{
    DEVICE_CALL(ordinal);
    return put(bytes, state.settings.memory);
}

CUresult cuDevicePrimaryCtxGetState(CUdevice ordinal, unsigned *flags, int *active)
{
    DEVICE_CALL(ordinal);
    TRY(put(flags, 0));
    return put(active, device->context_id != 0 ? 1 : 0);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice ordinal)
{
    DEVICE_CALL(ordinal);
    TRY(put_handle(context, device));
    retain_context(*device);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice ordinal)
{
    DEVICE_CALL(ordinal);
    return release_context(*device);
}

CUresult cuDevicePrimaryCtxReset(CUdevice ordinal)
{
    DEVICE_CALL(ordinal);
    destroy_context(*device);
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context)
{
    DRIVER_CALL(init);
    return put_handle(context, thread.context);
}

CUresult cuCtxSetCurrent(CUcontext context)
{
    DRIVER_CALL(init);
    if (context != nullptr) {
        return find_context(context, &thread.context);
    }
    thread.context = thread.depth != 0 ? thread.pushed[--thread.depth] : nullptr;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context)
{
    DRIVER_CALL(init);
    Device *device = nullptr;
    TRY(context == nullptr ? CUDA_ERROR_INVALID_VALUE : find_context(context, &device));
    if (thread.depth == thread.pushed.size()) {
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    thread.pushed[thread.depth++] = thread.context;
    thread.context = device;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context)
{
    DRIVER_CALL(init);
    if (thread.context == nullptr) {
        return CUDA_ERROR_INVALID_CONTEXT;
    }
    put_handle(context, thread.context); // it may be null
    thread.context = thread.depth != 0 ? thread.pushed[--thread.depth] : nullptr;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *ordinal)
{
    DRIVER_CALL(context);
    return put(ordinal, thread.context->ordinal);
}

SINCE(12000, cuCtxGetId)
CUresult since::cuCtxGetId(CUcontext context, unsigned long long *id)
{
    DRIVER_CALL(init);
    Device *device = nullptr;
    TRY(find_made_context(context, &device));
    return put(id, device->context_id);
}

#if CUDA_VERSION >= 13000
SINCE(13000, cuCtxGetDevice_v2)
CUresult since::cuCtxGetDevice_v2(CUdevice *ordinal, CUcontext context)
{
    DRIVER_CALL(init);
    Device *device = nullptr;
    TRY(find_made_context(context, &device));
    return put(ordinal, device->ordinal);
}

SINCE(13000, cuCtxSynchronize_v2)
CUresult since::cuCtxSynchronize_v2(CUcontext context)
{
    DRIVER_CALL(init);
    Device *device = nullptr;
    TRY(find_made_context(context, &device));
    TRY(device->error);
    return synchronize(*device);
}
#endif

CUresult cuCtxSynchronize()
{
    DRIVER_CALL(live_context);
    return synchronize(*thread.context);
}

CUresult cuCtxEnablePeerAccess(CUcontext context, unsigned /*flags*/)
{
    DRIVER_CALL(live_context);
    Device *peer = nullptr;
    TRY(find_made_context(context, &peer));
    return std::exchange(thread.context->peers[peer->ordinal], true)
               ? CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED
               : CUDA_SUCCESS;
}

CUresult cuCtxDisablePeerAccess(CUcontext context)
{
    DRIVER_CALL(live_context);
    Device *peer = nullptr;
    TRY(find_made_context(context, &peer));
    return std::exchange(thread.context->peers[peer->ordinal], false)
               ? CUDA_SUCCESS
               : CUDA_ERROR_PEER_ACCESS_NOT_ENABLED;
}

CUresult cuCtxGetLimit(size_t *value, CUlimit /*limit*/)
{
    DRIVER_CALL(live_context);
    return put(value, size_t{8} * 1024 * 1024);
}

CUresult cuCtxSetLimit(CUlimit /*limit*/, size_t /*value*/)
{
    DRIVER_CALL(live_context);
    return CUDA_SUCCESS;
}
