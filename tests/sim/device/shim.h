// Force-included in front of a .cu file, so that a host C++ compiler accepts it unchanged.
// Blocks run one at a time and their threads take turns, so plain accesses are already atomic.
#pragma once

#include "abi.h"

namespace sim
{

// Constant for the life of a GPU thread, which is all that the compiler needs to know.
__attribute__((const)) Dim thread_index();
__attribute__((const)) Dim block_index();
__attribute__((const)) Dim block_size();
__attribute__((const)) Dim grid_size();

bool meet_block(bool vote);
uint64_t exchange_in_warp(unsigned members, uint64_t value, unsigned lane_mask);
long long cycles();

template <class Parameter>
constexpr size_t parameter_bytes(void (*)(Parameter))
{
    return sizeof(Parameter);
}

template <class Parameter>
void call_with(void (*kernel)(Parameter), const void *parameter)
{
    kernel(*static_cast<const Parameter *>(parameter));
}

} // namespace sim

// The build finds kernels in the preprocessed text by this attribute.
#define __global__ __attribute__((noinline, used))
#define __device__
#define __host__
#define __shared__ static
#define __forceinline__ inline __attribute__((always_inline))
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

#define threadIdx (sim::thread_index())
#define blockIdx (sim::block_index())
#define blockDim (sim::block_size())
#define gridDim (sim::grid_size())

#define CUDASIM_KERNEL(name)                                                                       \
    {#name, sim::parameter_bytes(name),                                                            \
     [](const void *parameter) { sim::call_with(name, parameter); }}

inline void __syncthreads()
{
    sim::meet_block(false);
}

inline int __syncthreads_or(int vote)
{
    return sim::meet_block(vote != 0) ? 1 : 0;
}

inline void __threadfence()
{
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
}

inline void __threadfence_system()
{
    __threadfence();
}

inline long long clock64()
{
    return sim::cycles();
}

// Each of the four low hexadecimal digits of `picks` chooses one of the eight bytes, by three bits.
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned picks)
{
    const uint64_t bytes = static_cast<uint64_t>(high) << 32 | low;
    unsigned result = 0;
    for (unsigned i = 0; i < 4; i++) {
        result |= static_cast<unsigned>(bytes >> 8 * (picks >> 4 * i & 7) & 0xff) << 8 * i;
    }
    return result;
}

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift)
{
    return static_cast<unsigned>((static_cast<uint64_t>(high) << 32 | low) >> (shift % 32));
}

template <class Integer>
Integer __shfl_xor_sync(unsigned members, Integer value, int lane_mask)
{
    static_assert(static_cast<Integer>(1) / 2 == 0, "only integers are shuffled here");
    return static_cast<Integer>(
        sim::exchange_in_warp(members, static_cast<uint64_t>(value), lane_mask));
}

template <class Word>
Word atomicExch(Word *address, decltype(+*address) value)
{
    const Word old = *address;
    *address = value;
    return old;
}

template <class Word>
Word atomicAdd(Word *address, decltype(+*address) value)
{
    return atomicExch(address, *address + value);
}

template <class Word>
Word atomicMax(Word *address, decltype(+*address) value)
{
    return atomicExch(address, *address > value ? *address : value);
}
