// What the simulator's core and a library of host-compiled kernels know of each other.
#pragma once

#include <cstddef>
#include <cstdint>

namespace sim
{

constexpr unsigned max_block_threads = 1024;
// Room for a signal handler or a sanitizer's malloc. The odd part spreads stacks over cache sets.
constexpr size_t thread_stack_bytes = 64 * 1024 + 320;

struct Dim {
    unsigned x, y, z;
};

struct Span {
    uintptr_t begin;
    size_t size;

    bool holds(uintptr_t address, size_t bytes) const
    {
        return address - begin < size && bytes <= size - (address - begin);
    }
};

// Says whether an access is legal, and may name a span in which it need not be asked again.
using AccessCheck = bool (*)(uintptr_t address, size_t bytes, bool is_store, Span *unwatched);

struct HostKernel {
    const char *name; // null ends a table
    size_t parameter_bytes;
    void (*call)(const void *parameter);
};

struct KernelRun {
    const HostKernel *kernel;
    const void *parameter;
    Dim grid, block;
    char *stacks;
    AccessCheck access;
};

struct KernelLibrary {
    const HostKernel *kernels;
    int (*run)(const KernelRun *run); // returns a CUresult
    char *globals_begin, *globals_end;
};

} // namespace sim
