// What nvcc's generated code calls, and the launch functions. Kernels are known by name alone.
#include <unordered_map>

#include "../core/kernel_launch.h"
#include "runtime.h"

using namespace sim;

namespace
{

struct Configuration {
    std::array<unsigned, 6> sizes;
    size_t shared_bytes;
    cudaStream_t stream;
};

// A launch's arguments may themselves launch.
__thread std::array<Configuration, 8> configurations;
__thread size_t configurations_pushed;

auto &kernels_by_stub = *new std::unordered_map<const void *, Function *>;
auto &tables_by_binary = *new std::unordered_map<void **, std::shared_ptr<ParameterTable>>;

// The runtime takes a kernel's host stub or its handle.
template <class Body>
cudaError_t with_kernel(const void *symbol, Body body)
{
    return with_context([&] {
        Function *kernel = find_function(symbol);
        if (kernel == nullptr) {
            const auto entry = kernels_by_stub.find(symbol);
            if (entry == kernels_by_stub.end()) {
                return static_cast<CUresult>(cudaErrorInvalidDeviceFunction);
            }
            kernel = entry->second;
        }
        return body(*kernel);
    });
}

cudaError_t launch_symbol(const void *symbol, dim3 grid, dim3 block, void **parameters,
                          size_t shared_bytes, cudaStream_t stream)
{
    return with_kernel(symbol, [&](Function &kernel) {
        const LaunchShape shape{
            {grid.x, grid.y, grid.z}, {block.x, block.y, block.z}, shared_bytes};
        return launch_function(kernel, shape, stream, parameters, nullptr);
    });
}

} // namespace

extern "C" {

void **__cudaRegisterFatBinary(void *binary)
{
    const Lock lock;
    tables_by_binary[static_cast<void **>(binary)] =
        std::make_shared<ParameterTable>(ParameterTable::of_registered(binary));
    return static_cast<void **>(binary);
}

void __cudaRegisterFatBinaryEnd(void ** /*binary*/)
{
}

void __cudaUnregisterFatBinary(void ** /*binary*/)
{
}

char __cudaInitModule(void ** /*binary*/)
{
    return 1;
}

// These two ignore their arguments.
void __cudaRegisterVar()
{
}

void __cudaRegisterManagedVar()
{
}

// The real function has six more arguments.
void __cudaRegisterFunction(void **binary, const char *stub, char * /*symbol*/, const char *name)
{
    const Lock lock;
    kernels_by_stub[stub] = new_kernel(name, tables_by_binary[binary]);
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes,
                                     cudaStream_t stream)
{
    configurations.at(configurations_pushed++) = {
        {grid.x, grid.y, grid.z, block.x, block.y, block.z}, shared_bytes, stream};
    return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes, void *stream)
{
    if (configurations_pushed == 0) {
        return cudaErrorMissingConfiguration;
    }
    const Configuration &top = configurations[--configurations_pushed];
    *grid = dim3(top.sizes[0], top.sizes[1], top.sizes[2]);
    *block = dim3(top.sizes[3], top.sizes[4], top.sizes[5]);
    *shared_bytes = top.shared_bytes;
    *static_cast<cudaStream_t *>(stream) = top.stream;
    return cudaSuccess;
}

// Generated code calls this once and keeps the answer, so it must work in a dead context too.
cudaError_t __cudaGetKernel(cudaKernel_t *handle, const void *stub)
{
    const Lock lock;
    const auto entry = kernels_by_stub.find(stub);
    if (entry == kernels_by_stub.end()) {
        return cudaErrorInvalidDeviceFunction;
    }
    *handle = reinterpret_cast<cudaKernel_t>(entry->second);
    return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(cudaKernel_t kernel, dim3 grid, dim3 block, void **parameters,
                               size_t shared_bytes, cudaStream_t stream)
{
    return launch_symbol(kernel, grid, block, parameters, shared_bytes, stream);
}

} // extern "C"

cudaError_t cudaLaunchKernel(const void *symbol, dim3 grid, dim3 block, void **parameters,
                             size_t shared_bytes, cudaStream_t stream)
{
    return launch_symbol(symbol, grid, block, parameters, shared_bytes, stream);
}

cudaError_t cudaLaunchCooperativeKernel(const void *symbol, dim3 grid, dim3 block,
                                        void **parameters, size_t shared_bytes, cudaStream_t stream)
{
    return launch_symbol(symbol, grid, block, parameters, shared_bytes, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *symbol,
                                void **parameters)
{
    return launch_symbol(symbol, config->gridDim, config->blockDim, parameters,
                         config->dynamicSmemBytes, config->stream);
}

cudaError_t cudaGetKernel(cudaKernel_t *handle, const void *stub)
{
    return report(static_cast<CUresult>(__cudaGetKernel(handle, stub)));
}

cudaError_t cudaGetFuncBySymbol(cudaFunction_t *handle, const void *symbol)
{
    return with_kernel(symbol, [&](const Function &kernel) {
        return kernel_in_context(kernel, *thread.context, reinterpret_cast<Function **>(handle));
    });
}

cudaError_t cudaFuncGetName(const char **name, const void *symbol)
{
    return with_kernel(symbol,
                       [&](const Function &kernel) { return put_if_wanted(name, kernel.name); });
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, const void *symbol)
{
    return with_kernel(symbol, [&](const Function &kernel) {
        *attributes = {};
        attributes->maxThreadsPerBlock = static_cast<int>(kernel.max_threads);
        attributes->numRegs = 32;
        attributes->ptxVersion = static_cast<int>(state.settings.capability);
        attributes->binaryVersion = attributes->ptxVersion;
        attributes->maxDynamicSharedSizeBytes = 48 * 1024;
        return CUDA_SUCCESS;
    });
}

cudaError_t cudaFuncSetAttribute(const void *symbol, cudaFuncAttribute /*which*/, int /*value*/)
{
    return with_kernel(symbol, [](const Function &) { return CUDA_SUCCESS; });
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *symbol,
                                                                   int /*threads*/,
                                                                   size_t /*shared_bytes*/,
                                                                   unsigned /*flags*/)
{
    return with_kernel(symbol, [&](const Function &) { return put_if_wanted(blocks, 2); });
}
