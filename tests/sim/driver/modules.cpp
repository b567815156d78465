// Modules, functions and launches.
#include <cstdio>

#include "../core/kernel_launch.h"
#include "driver.h"

using namespace sim;

#define FUNCTION_CALL(handle)                                                                      \
    DRIVER_CALL(live_context);                                                                     \
    Function *function = find_function(handle);                                                    \
    TRY(function == nullptr ? CUDA_ERROR_INVALID_HANDLE : CUDA_SUCCESS)

CUresult cuModuleLoadData(CUmodule *module, const void *image)
{
    DRIVER_CALL(live_context);
    return load_module(*thread.context, image, reinterpret_cast<Module **>(module));
}

CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned /*option_count*/,
                            CUjit_option * /*options*/, void ** /*values*/)
{
    DRIVER_CALL(live_context);
    return load_module(*thread.context, image, reinterpret_cast<Module **>(module));
}

CUresult cuModuleLoad(CUmodule *module, const char *path)
{
    DRIVER_CALL(live_context);
    FILE *file = fopen(path, "rb");
    if (file == nullptr) {
        return CUDA_ERROR_FILE_NOT_FOUND;
    }
    std::string image;
    for (int byte = fgetc(file); byte != EOF; byte = fgetc(file)) {
        image += static_cast<char>(byte);
    }
    (void)fclose(file);
    return load_module(*thread.context, image.c_str(), reinterpret_cast<Module **>(module));
}

CUresult cuModuleUnload(CUmodule handle)
{
    DRIVER_CALL(live_context);
    Module *module = find_module(handle);
    return module == nullptr ? CUDA_ERROR_INVALID_HANDLE : unload_module(*module);
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule handle, const char *name)
{
    DRIVER_CALL(live_context);
    Module *module = find_module(handle);
    return module == nullptr ? CUDA_ERROR_INVALID_HANDLE
                             : get_function(*module, name, reinterpret_cast<Function **>(function));
}

CUresult cuModuleGetGlobal(CUdeviceptr *address, size_t *bytes, CUmodule handle, const char *name)
{
    DRIVER_CALL(live_context);
    const Module *module = find_module(handle);
    return module == nullptr ? CUDA_ERROR_INVALID_HANDLE
                             : get_variable(*module, name, address, bytes);
}

SINCE(12030, cuFuncGetName)
CUresult since::cuFuncGetName(const char **name, CUfunction handle)
{
    DRIVER_CALL(init);
    const Function *function = find_function(handle);
    return function == nullptr || function->module == nullptr ? CUDA_ERROR_INVALID_VALUE
                                                              : put(name, function->name);
}

SINCE(12030, cuKernelGetName)
CUresult since::cuKernelGetName(const char **name, CUkernel handle)
{
    DRIVER_CALL(init);
    const Function *kernel = find_function(handle);
    return kernel == nullptr || kernel->module != nullptr ? CUDA_ERROR_INVALID_VALUE
                                                          : put(name, kernel->name);
}

SINCE(12040, cuFuncGetParamInfo)
CUresult since::cuFuncGetParamInfo(CUfunction handle, size_t index, size_t *offset, size_t *bytes)
{
    load_decompressors();
    FUNCTION_CALL(handle);
    return function->module == nullptr ? CUDA_ERROR_INVALID_HANDLE
                                       : get_parameter(*function, index, offset, bytes);
}

SINCE(12040, cuKernelGetParamInfo)
CUresult since::cuKernelGetParamInfo(CUkernel handle, size_t index, size_t *offset, size_t *bytes)
{
    load_decompressors();
    DRIVER_CALL(init);
    Function *kernel = find_function(handle);
    TRY(kernel == nullptr || kernel->module != nullptr ? CUDA_ERROR_INVALID_HANDLE : CUDA_SUCCESS);
    // A library's PTX is parsed only for a context.
    if (kernel->parameters == nullptr && kernel->library->ptx && thread.context != nullptr) {
        TRY(kernel_in_context(*kernel, *thread.context, &kernel));
    }
    return get_parameter(*kernel, index, offset, bytes);
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction handle)
{
    FUNCTION_CALL(handle);
    return put(value, attribute_of(*function, which));
}

CUresult cuFuncSetAttribute(CUfunction handle, CUfunction_attribute /*which*/, int /*value*/)
{
    FUNCTION_CALL(handle);
    return CUDA_SUCCESS;
}

CUresult cuFuncSetCacheConfig(CUfunction handle, CUfunc_cache /*config*/)
{
    FUNCTION_CALL(handle);
    return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction handle,
                                                     int /*threads*/, size_t /*shared_bytes*/)
{
    FUNCTION_CALL(handle);
    return put(blocks, 2);
}

CUresult cuLaunchKernel(CUfunction handle, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void **parameters, void **extra)
{
    FUNCTION_CALL(handle);
    return launch_function(*function,
                           {{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes},
                           stream, parameters, extra);
}

// Blocks still run one at a time, so they cannot wait for one another.
CUresult cuLaunchCooperativeKernel(CUfunction handle, unsigned grid_x, unsigned grid_y,
                                   unsigned grid_z, unsigned block_x, unsigned block_y,
                                   unsigned block_z, unsigned shared_bytes, CUstream stream,
                                   void **parameters)
{
    FUNCTION_CALL(handle);
    return launch_function(*function,
                           {{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes},
                           stream, parameters, nullptr);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction handle, void **parameters,
                          void **extra)
{
    FUNCTION_CALL(handle);
    return launch_function(*function,
                           {{config->gridDimX, config->gridDimY, config->gridDimZ},
                            {config->blockDimX, config->blockDimY, config->blockDimZ},
                            config->sharedMemBytes},
                           config->hStream, parameters, extra);
}
