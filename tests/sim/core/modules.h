// Loaded code, and launching it.
#pragma once

#include <string>

#include "../device/abi.h"
#include "state.h"

namespace sim
{

struct LoadedLibrary;
struct Module;

// A CUfunction if it has a module. Otherwise a CUkernel, which belongs to no context.
struct Function {
    bool alive;
    const char *name;
    Module *module;
    const HostKernel *host_twin; // null: it computes nothing
    unsigned max_threads;
};

struct Module {
    struct Entry {
        std::string name;
        const HostKernel *host_twin;
        unsigned max_threads;
        Function *function;
    };

    bool alive;
    Device *device;
    bool is_ptx; // a binary is not parsed, so it has any entry that is asked for
    std::vector<Entry *> entries;
    LoadedLibrary *library;
    std::vector<char> globals; // its __device__ variables while another module's are resident
};

CUresult load_module(Device &device, const void *image, Module **module);
CUresult unload_module(Module &module);
void unload_modules(Device &device);
Module *find_module(const void *handle);
CUresult get_function(Module &module, const char *name, Function **function);
Function *find_function(const void *handle);
// The name must outlive the kernel.
Function *new_kernel(const char *name);
CUresult kernel_in_context(const Function &kernel, Device &device, Function **function);

struct LaunchShape {
    Dim grid, block;
    size_t shared_bytes;
};

CUresult launch_function(const Function &function, const LaunchShape &shape, const void *stream,
                         void **parameters, void **extra);

} // namespace sim
