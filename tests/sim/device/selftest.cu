// Kernels for the simulator's own tests.
using u64 = unsigned long long;

struct Arguments {
    u64 to, from, count;
};

struct alignas(16) Vector {
    u64 low, high;
};

__device__ u64 calls;

// to[0] += the sum of from[0..count), by way of shuffles, shared memory and atomics.
extern "C" __global__ void __launch_bounds__(128) selftest_sum(Arguments arguments)
{
    __shared__ u64 total;
    if (threadIdx.x == 0)
        total = 0;
    u64 sum = 0;
    for (u64 i = blockIdx.x * blockDim.x + threadIdx.x; i < arguments.count;
         i += gridDim.x * blockDim.x)
        sum += ((const u64 *)arguments.from)[i];
    if (!__syncthreads_or(sum != 0))
        return;
    for (int distance = 16; distance > 0; distance /= 2)
        sum += __shfl_xor_sync(~0U, sum, distance);
    if (threadIdx.x % 32 == 0)
        atomicAdd(&total, sum);
    __syncthreads();
    if (threadIdx.x == 0)
        atomicAdd((u64 *)arguments.to, total);
}

extern "C" __global__ void selftest_copy_vector(Arguments arguments)
{
    *(Vector *)arguments.to = *(const Vector *)arguments.from;
}

// Appends each block's index to a list, in the order in which they run.
extern "C" __global__ void selftest_list_blocks(Arguments arguments)
{
    ((u64 *)arguments.to)[atomicAdd(&calls, 1)] = blockIdx.x;
}

extern "C" __global__ void selftest_mismatched_barriers(Arguments arguments)
{
    if (threadIdx.x == 0)
        __syncthreads();
    else
        __shfl_xor_sync(~0U, arguments.count, 1);
}
