// Sees every load and store of a kernel. The kernel is compiled with -fsanitize=thread,alignment
// and linked to these functions in place of the sanitizers' own. ThreadSanitizer's calls are used
// because, unlike AddressSanitizer's, none is optimised away as a repeat.
#include <array>

#include "threads.h"

extern "C" {
// From the build's table, and from the linker.
extern const sim::HostKernel cudasim_kernels[];
extern char __ehdr_start[], __bss_start[], _end[];
}

namespace
{

constexpr int illegal_address = 700;
constexpr int misaligned_address = 716;

const sim::KernelRun *launch;
sim::Span stacks, image, parameter;
std::array<sim::Span, 2> recent;

sim::Span span(const void *begin, size_t size)
{
    return {reinterpret_cast<uintptr_t>(begin), size};
}

__attribute__((noinline)) void check_slowly(uintptr_t address, size_t bytes, bool is_store)
{
    if (recent[1].holds(address, bytes) || image.holds(address, bytes) ||
        parameter.holds(address, bytes)) {
        return;
    }
    sim::Span unwatched{};
    if (!launch->access(address, bytes, is_store, &unwatched)) {
        sim::trap(illegal_address);
    }
    if (unwatched.size != 0) {
        recent = {unwatched, recent[0]};
    }
}

inline void check(const void *pointer, size_t bytes, bool is_store)
{
    const auto address = reinterpret_cast<uintptr_t>(pointer);
    if (address - stacks.begin >= stacks.size && !recent[0].holds(address, bytes)) {
        check_slowly(address, bytes, is_store);
    }
}

int run(const sim::KernelRun *request)
{
    launch = request;
    stacks = span(request->stacks, sim::max_block_threads * sim::thread_stack_bytes);
    image = span(__ehdr_start,
                 reinterpret_cast<uintptr_t>(_end) - reinterpret_cast<uintptr_t>(__ehdr_start));
    parameter = span(request->parameter, request->kernel->parameter_bytes);
    recent = {};
    return sim::run_grid(*request);
}

} // namespace

#define ACCESS(name, bytes, is_store)                                                              \
    void name(const void *pointer)                                                                 \
    {                                                                                              \
        check(pointer, bytes, is_store);                                                           \
    }
#define ACCESSES(bytes)                                                                            \
    ACCESS(__tsan_read##bytes, bytes, false)                                                       \
    ACCESS(__tsan_write##bytes, bytes, true)                                                       \
    ACCESS(__tsan_unaligned_read##bytes, bytes, false)                                             \
    ACCESS(__tsan_unaligned_write##bytes, bytes, true)

extern "C" {

ACCESSES(1)
ACCESSES(2)
ACCESSES(4)
ACCESSES(8)
ACCESSES(16)

void __tsan_read_range(const void *pointer, size_t bytes)
{
    check(pointer, bytes, false);
}

void __tsan_write_range(const void *pointer, size_t bytes)
{
    check(pointer, bytes, true);
}

void __tsan_atomic_signal_fence(int /*order*/)
{
}

void __tsan_init()
{
}

void __ubsan_handle_type_mismatch_v1_abort(const void * /*site*/, const void * /*pointer*/)
{
    sim::trap(misaligned_address);
}

__attribute__((visibility("default"))) extern const sim::KernelLibrary cudasim_library;
const sim::KernelLibrary cudasim_library{cudasim_kernels, run, __bss_start, _end};

} // extern "C"
