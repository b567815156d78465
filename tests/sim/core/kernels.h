// Runs kernels, compiled for the host or interpreted, and polices their memory accesses.
#pragma once

#include <string>

#include "work.h"

namespace sim
{

struct LoadedLibrary;
struct Module;

// Looks in the libraries that CUDASIM_KERNELS lists. Null if the kernel has no host twin.
const HostKernel *find_host_kernel(const std::string &name, LoadedLibrary **library);
CUresult run_kernel(Work &work);
void publish_stores(const Work &work);
void publish_text(const Work &work);
// Drops what was held back from the host.
void forget_output(Work &work);
void forget_globals(Module &module);

} // namespace sim
