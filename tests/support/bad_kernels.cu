/* Kernels that really fault on a GPU, in an extension such as a user would build. */
#ifndef __CUDACC_RTC__ /* NVRTC has assert built in, and takes no host code */
#include <assert.h>
#include <string.h>
#endif

/* Nothing is mapped here. */
#define NOWHERE 0x7e0000000000ULL

__device__ int sink[4];

__global__ void harmless(unsigned long long)
{
    sink[0] = 1;
}

__global__ void bad_load(unsigned long long address)
{
    sink[0] = *(volatile int *)address;
}

__global__ void bad_store(unsigned long long address)
{
    *(volatile int *)address = 1;
}

__global__ void bad_shared(unsigned long long address)
{
    __shared__ volatile int cells[32];
    cells[address >> 26] = 1;
    sink[0] = cells[0];
}

__global__ void misaligned(unsigned long long address)
{
    *(volatile int *)((char *)sink + (address != 0)) = 1;
}

__global__ void bad_trap(unsigned long long)
{
    __trap();
}

__global__ void bad_assert(unsigned long long address)
{
    assert(address == 0);
}

#ifndef __CUDACC_RTC__

static const struct {
    const char *name;
    void (*kernel)(unsigned long long);
} kernels[] = {{"harmless", harmless},     {"bad_load", bad_load},     {"bad_store", bad_store},
               {"bad_shared", bad_shared}, {"misaligned", misaligned}, {"bad_trap", bad_trap},
               {"bad_assert", bad_assert}};

/* Loads every kernel now. A first launch would load its own, and may wait for the GPU to do so. */
extern "C" int load()
{
    for (const auto &entry : kernels) {
        cudaFuncAttributes attributes;
        cudaFuncGetAttributes(&attributes, entry.kernel);
    }
    return (int)cudaGetLastError();
}

template <class T>
__global__ void copy_first(int count, T *__restrict__ to, const T *from)
{
    if (count)
        *to = *from;
}

/* Launches it in each of the runtime's ways, by `way` from 0 to 3. Returns the CUDA error. */
extern "C" int launch_copy(int way, float *to, const float *from, cudaStream_t stream)
{
    int count = 1;
    void *arguments[] = {&count, &to, &from};
    const void *kernel = (const void *)copy_first<float>;
    cudaLaunchConfig_t config = {dim3(1), dim3(1), 0, stream, nullptr, 0};
    if (way == 0)
        copy_first<<<1, 1, 0, stream>>>(count, to, from);
    if (way == 1)
        cudaLaunchKernel(kernel, 1, 1, arguments, 0, stream);
    if (way == 2)
        cudaLaunchCooperativeKernel(kernel, 1, 1, arguments, 0, stream);
    if (way == 3)
        cudaLaunchKernelExC(&config, kernel, arguments);
    return (int)cudaGetLastError();
}

/* Returns the launch's CUDA error, or -1 if there is no such kernel. */
extern "C" int launch(const char *name, cudaStream_t stream)
{
    for (const auto &entry : kernels) {
        if (strcmp(entry.name, name) == 0) {
            entry.kernel<<<1, 1, 0, stream>>>(NOWHERE);
            return (int)cudaGetLastError();
        }
    }
    return -1;
}

#endif
