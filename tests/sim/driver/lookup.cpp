// cuGetProcAddress, through which cuda-bindings and so Numba find every other function.
#include <dlfcn.h>

#include <cstring>

#include "driver.h"

using namespace sim;

namespace
{

struct SecondForm {
    const char *name;
    int since;
};

// Any other function's _v2 is so old that it is always the one meant.
constexpr SecondForm recent_second_forms[] = {
    {"cuCtxGetDevice", 13000},  {"cuCtxSynchronize", 13000},     {"cuGetProcAddress", 12000},
    {"cuDeviceGetUuid", 11040}, {"cuStreamWriteValue32", 11070},
};

// Call it without the lock, as the loader has a lock of its own.
void *find_entry_point(const std::string &name, int version)
{
    static void *const self = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    bool wants_second = true;
    for (const SecondForm &form : recent_second_forms) {
        wants_second &= name != form.name || version >= form.since;
    }
    void *second = wants_second ? dlsym(self, (name + "_v2").c_str()) : nullptr;
    return second != nullptr ? second : dlsym(self, name.c_str());
}

CUstream own_if_null(CUstream stream)
{
    return stream != nullptr ? stream : CU_STREAM_PER_THREAD;
}

} // namespace

extern "C" CUresult cuLaunchKernel_ptsz(CUfunction function, unsigned grid_x, unsigned grid_y,
                                        unsigned grid_z, unsigned block_x, unsigned block_y,
                                        unsigned block_z, unsigned shared_bytes, CUstream stream,
                                        void **parameters, void **extra)
{
    return cuLaunchKernel(function, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes,
                          own_if_null(stream), parameters, extra);
}

extern "C" CUresult cuLaunchKernelEx_ptsz(const CUlaunchConfig *config, CUfunction function,
                                          void **parameters, void **extra)
{
    CUlaunchConfig own = *config;
    own.hStream = own_if_null(own.hStream);
    return cuLaunchKernelEx(&own, function, parameters, extra);
}

namespace
{

// The same function, at an address that has no exported name.
template <auto function>
void *unexported()
{
    constexpr decltype(function) twin = [](auto... arguments) { return function(arguments...); };
    return reinterpret_cast<void *>(twin);
}

template <auto... functions>
void *hide_if_among(void *found)
{
    ((found = found == reinterpret_cast<void *>(functions) ? unexported<functions>() : found), ...);
    return found;
}

} // namespace

#undef cuGetProcAddress

CUresult cuGetProcAddress_v2(const char *name, void **function, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult *status)
{
    void *found = name != nullptr ? find_entry_point(name, version) : nullptr;
    const bool per_thread = flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
    if (per_thread && found != nullptr) {
        found = find_entry_point(std::string(name) + "_ptsz", version);
    }
    DRIVER_CALL(nothing);
    if (per_thread && found == nullptr) {
        return CUDA_ERROR_NOT_SUPPORTED;
    }
    if (state.settings.exported_entry_points == 0) {
        found = hide_if_among<cuLaunchKernel, cuLaunchKernel_ptsz, cuLaunchKernelEx,
                              cuLaunchKernelEx_ptsz>(found);
    }
    if (name == nullptr || version > state.settings.driver_version) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    put(status, // it may be null
        found != nullptr ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND);
    return put(function, found);
}

extern "C" CUresult cuGetProcAddress(const char *name, void **function, int version,
                                     cuuint64_t flags)
{
    return cuGetProcAddress_v2(name, function, version, flags, nullptr);
}
