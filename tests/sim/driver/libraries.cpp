// Libraries and their kernels, which belong to no context.
#include "../core/modules.h"
#include "driver.h"

using namespace sim;

#define LIBRARY_CALL(needs, handle)                                                                \
    DRIVER_CALL(needs);                                                                            \
    Library *library = find_library(handle);                                                       \
    TRY(library == nullptr ? CUDA_ERROR_INVALID_HANDLE : CUDA_SUCCESS)

#define KERNEL_CALL(needs, handle)                                                                 \
    DRIVER_CALL(needs);                                                                            \
    const Function *kernel = find_function(handle);                                                \
    TRY(kernel == nullptr || kernel->module != nullptr ? CUDA_ERROR_INVALID_HANDLE : CUDA_SUCCESS)

CUresult cuLibraryLoadData(CUlibrary *library, const void *image, CUjit_option * /*jit_options*/,
                           void ** /*jit_values*/, unsigned /*jit_count*/,
                           CUlibraryOption * /*options*/, void ** /*values*/, unsigned /*count*/)
{
    DRIVER_CALL(init);
    return load_library(image, reinterpret_cast<Library **>(library));
}

CUresult cuLibraryUnload(CUlibrary handle)
{
    LIBRARY_CALL(init, handle);
    return unload_library(*library);
}

CUresult cuLibraryGetKernel(CUkernel *kernel, CUlibrary handle, const char *name)
{
    LIBRARY_CALL(init, handle);
    return get_kernel(*library, name, reinterpret_cast<Function **>(kernel));
}

CUresult cuLibraryGetModule(CUmodule *module, CUlibrary handle)
{
    LIBRARY_CALL(live_context, handle);
    Module *loaded = nullptr;
    TRY(library_in_context(*library, *thread.context, &loaded));
    return put_handle(module, loaded);
}

CUresult cuLibraryGetGlobal(CUdeviceptr *address, size_t *bytes, CUlibrary handle, const char *name)
{
    LIBRARY_CALL(live_context, handle);
    Module *module = nullptr;
    TRY(library_in_context(*library, *thread.context, &module));
    return get_variable(*module, name, address, bytes);
}

CUresult cuKernelGetFunction(CUfunction *function, CUkernel handle)
{
    KERNEL_CALL(live_context, handle);
    return kernel_in_context(*kernel, *thread.context, reinterpret_cast<Function **>(function));
}

CUresult cuKernelGetAttribute(int *value, CUfunction_attribute which, CUkernel handle,
                              CUdevice /*device*/)
{
    KERNEL_CALL(init, handle);
    return put(value, attribute_of(*kernel, which));
}

CUresult cuKernelSetAttribute(CUfunction_attribute /*which*/, int /*value*/, CUkernel handle,
                              CUdevice /*device*/)
{
    KERNEL_CALL(init, handle);
    return CUDA_SUCCESS;
}
