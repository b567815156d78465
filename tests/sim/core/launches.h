// The one way onto a stream for kernels, library calls, copies and markers. It counts and logs
// them, and chooses which ones fault.
#pragma once

#include <string>

#include "streams.h"

namespace sim
{

// own_kernel is one whose source is among CUDASIM_KERNELS. The order is that of cudasim's kind
// names.
enum class Launch : uint8_t { kernel, own_kernel, library, graph, copy, memset };

struct Trap {
    uint64_t id;
    std::string pattern;
    CUresult code;
    int64_t skip;
    bool counts_own_kernels;
};

struct Observers {
    std::vector<Trap> traps;
    // Called on the launching thread, without the lock.
    void (*on_trap)(uint64_t id, const char *record);
    int logs_open;
    std::string log; // one record a line
};

extern Observers &observers;

// Takes ownership of the work.
CUresult launch(Stream &stream, Launch kind, const char *name, Work *work = nullptr);
CUresult write_value(Stream &stream, uintptr_t address, uint32_t value);

// The code that fault_on() has chosen for this launch, or 0.
CUresult spring_trap(const Stream &stream, Launch kind, const char *name);

// Layer 3 knows before an op starts that its kernel will assert. This makes the calling thread's
// next kernel whose name matches do so. A code of 0 cancels it.
void expect_assert(const char *pattern, CUresult code);
CUresult take_expected_assert(Launch kind, const char *name);

// Whether any of the pattern's alternatives, separated by '|', is in the name. Case is ignored.
bool matches(const char *pattern, const char *name);

} // namespace sim
