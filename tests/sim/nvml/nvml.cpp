// libnvidia-ml.so.1. It sees every installed GPU, whatever CUDA_VISIBLE_DEVICES says, and needs no
// cuInit.
#include <nvml.h>
#include <strings.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <map>

#include "../core/calls.h"
#include "../core/identity.h"
#include "../core/memory.h"

using namespace sim;

// For each registered device, how many of its Xids are in the past.
struct nvmlEventSet_st {
    std::map<Device *, size_t> seen;
};

namespace
{

int open_count = 0;

Device *find(nvmlDevice_t handle)
{
    for (int index = 0; index < installed_devices(); index++) {
        if (static_cast<void *>(&state.devices[index]) == static_cast<void *>(handle)) {
            return &state.devices[index];
        }
    }
    return nullptr;
}

template <class Test>
nvmlReturn_t find_where(nvmlDevice_t *handle, Test test)
{
    for (int index = 0; index < installed_devices(); index++) {
        if (test(state.devices[index])) {
            *handle = reinterpret_cast<nvmlDevice_t>(&state.devices[index]);
            return NVML_SUCCESS;
        }
    }
    return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t put_text(const std::string &text, char *buffer, unsigned size)
{
    if (text.size() >= size) {
        return NVML_ERROR_INSUFFICIENT_SIZE;
    }
    return copy_text(text, buffer, size) == CUDA_SUCCESS ? NVML_SUCCESS
                                                         : NVML_ERROR_INVALID_ARGUMENT;
}

bool next_xid(nvmlEventSet_st &set, nvmlEventData_t *data)
{
    for (auto &[device, seen] : set.seen) {
        if (seen < device->health.xids.size()) {
            *data = {reinterpret_cast<nvmlDevice_t>(device), nvmlEventTypeXidCriticalError,
                     device->health.xids[seen++], ~0U, ~0U};
            return true;
        }
    }
    return false;
}

} // namespace

#define ANY_CALL()                                                                                 \
    static CallSite site{__func__, 0, nullptr};                                                    \
    const Lock lock;                                                                               \
    if (const CUresult injected = enter(site, Needs::nothing))                                     \
    return static_cast<nvmlReturn_t>(injected)

#define NVML_CALL()                                                                                \
    ANY_CALL();                                                                                    \
    if (open_count == 0)                                                                           \
    return NVML_ERROR_UNINITIALIZED

#define DEVICE_CALL(handle)                                                                        \
    NVML_CALL();                                                                                   \
    Device *device = find(handle);                                                                 \
    if (device == nullptr)                                                                         \
    return NVML_ERROR_INVALID_ARGUMENT

nvmlReturn_t nvmlInitWithFlags(unsigned /*flags*/)
{
    ANY_CALL();
    open_count++;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlInit_v2()
{
    return nvmlInitWithFlags(0);
}

#undef nvmlInit
extern "C" nvmlReturn_t nvmlInit()
{
    return nvmlInitWithFlags(0);
}

nvmlReturn_t nvmlShutdown()
{
    NVML_CALL();
    open_count--;
    return NVML_SUCCESS;
}

const char *nvmlErrorString(nvmlReturn_t result)
{
    return result == NVML_SUCCESS ? "Success" : "Unknown Error";
}

nvmlReturn_t nvmlSystemGetDriverVersion(char *version, unsigned size)
{
    NVML_CALL();
    constexpr std::array<std::pair<int, const char *>, 4> releases{
        {{13000, "580.82.07"}, {12080, "570.86.15"}, {12040, "550.54.15"}, {12000, "525.60.13"}}};
    for (const auto &[cuda, release] : releases) {
        if (state.settings.driver_version >= cuda) {
            return put_text(release, version, size);
        }
    }
    return put_text("470.57.02", version, size);
}

nvmlReturn_t nvmlSystemGetCudaDriverVersion_v2(int *version)
{
    NVML_CALL();
    *version = static_cast<int>(state.settings.driver_version);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlSystemGetCudaDriverVersion(int *version)
{
    return nvmlSystemGetCudaDriverVersion_v2(version);
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count)
{
    NVML_CALL();
    *count = installed_devices();
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *handle)
{
    NVML_CALL();
    if (index >= static_cast<unsigned>(installed_devices())) {
        return NVML_ERROR_INVALID_ARGUMENT;
    }
    *handle = reinterpret_cast<nvmlDevice_t>(&state.devices[index]);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *text, nvmlDevice_t *handle)
{
    NVML_CALL();
    return find_where(handle, [&](const Device &device) { return uuid_text(device) == text; });
}

nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char *text, nvmlDevice_t *handle)
{
    NVML_CALL();
    const char *past_domain = strchr(text, ':'); // the domain has four digits or eight
    if (past_domain == nullptr) {
        return NVML_ERROR_INVALID_ARGUMENT;
    }
    return find_where(handle, [&](const Device &device) {
        return strcasecmp(strchr(pci_bus_id(device).c_str(), ':'), past_domain) == 0;
    });
}

nvmlReturn_t nvmlDeviceGetIndex(nvmlDevice_t handle, unsigned *index)
{
    DEVICE_CALL(handle);
    *index = device - state.devices.data();
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t handle, char *name, unsigned size)
{
    DEVICE_CALL(handle);
    return put_text(device_name, name, size);
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t handle, char *text, unsigned size)
{
    DEVICE_CALL(handle);
    return put_text(uuid_text(*device), text, size);
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t handle, nvmlMemory_t *memory)
{
    DEVICE_CALL(handle);
    memory->total = state.settings.memory;
    memory->free = free_memory(*device);
    memory->used = device->allocated;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCudaComputeCapability(nvmlDevice_t handle, int *major, int *minor)
{
    DEVICE_CALL(handle);
    attribute(*device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, major);
    attribute(*device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, minor);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t handle, nvmlMemoryErrorType_t type,
                                         nvmlEccCounterType_t /*period*/, unsigned long long *count)
{
    DEVICE_CALL(handle);
    *count = type == NVML_MEMORY_ERROR_TYPE_CORRECTED ? device->health.ecc_corrected
                                                      : device->health.ecc_uncorrected;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetRemappedRows(nvmlDevice_t handle, unsigned *corrected,
                                       unsigned *uncorrected, unsigned *pending, unsigned *failed)
{
    DEVICE_CALL(handle);
    if (state.settings.capability < 80) {
        return NVML_ERROR_NOT_SUPPORTED;
    }
    *corrected = device->health.rows_corrected;
    *uncorrected = device->health.rows_uncorrected;
    *pending = device->health.rows_pending;
    *failed = device->health.rows_failed;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *set)
{
    NVML_CALL();
    *set = new nvmlEventSet_st;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetFree(nvmlEventSet_t set)
{
    NVML_CALL();
    delete set;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetSupportedEventTypes(nvmlDevice_t handle, unsigned long long *types)
{
    DEVICE_CALL(handle);
    *types = nvmlEventTypeXidCriticalError;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t handle, unsigned long long types,
                                      nvmlEventSet_t set)
{
    DEVICE_CALL(handle);
    if (types != nvmlEventTypeXidCriticalError) {
        return NVML_ERROR_NOT_SUPPORTED;
    }
    set->seen.emplace(device, device->health.xids.size());
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *data, unsigned milliseconds)
{
    NVML_CALL();
    for (unsigned waited = 0; !next_xid(*set, data); waited++) {
        if (waited >= milliseconds) {
            return NVML_ERROR_TIMEOUT;
        }
        const Unlock unlock;
        usleep(1000);
    }
    return NVML_SUCCESS;
}

// PyTorch needs these three to word an out-of-memory error.

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t handle, unsigned *count,
                                                     nvmlProcessInfo_t * /*processes*/)
{
    DEVICE_CALL(handle);
    *count = 0;
    return NVML_SUCCESS;
}

#undef nvmlDeviceGetComputeRunningProcesses
extern "C" nvmlReturn_t nvmlDeviceGetComputeRunningProcesses(nvmlDevice_t handle, unsigned *count,
                                                             nvmlProcessInfo_v1_t * /*processes*/)
{
    return nvmlDeviceGetComputeRunningProcesses_v3(handle, count, nullptr);
}

nvmlReturn_t nvmlDeviceGetNvLinkRemoteDeviceType(nvmlDevice_t /*handle*/, unsigned /*link*/,
                                                 nvmlIntNvLinkDeviceType_t * /*type*/)
{
    return NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetNvLinkRemotePciInfo_v2(nvmlDevice_t /*handle*/, unsigned /*link*/,
                                                 nvmlPciInfo_t * /*pci*/)
{
    return NVML_ERROR_NOT_SUPPORTED;
}
