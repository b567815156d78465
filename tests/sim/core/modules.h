// Loaded code: modules, which belong to a context, and libraries, which do not.
#pragma once

#include <string>

#include "../ptx/interpreter.h"
#include "parameters.h"
#include "state.h"

namespace sim
{

struct LoadedLibrary;
struct Library;
struct Module;

// A CUfunction if it has a module. Otherwise a CUkernel, which belongs to no context. With neither
// a host twin nor PTX, it computes nothing.
struct Function {
    bool alive;
    const char *name;
    Module *module;
    Library *library;
    unsigned max_threads;
    bool is_own; // its source is among CUDASIM_KERNELS
    const HostKernel *host_twin;
    const ptx::Routine *ptx;
    std::shared_ptr<const ptx::Program> program; // made at its first launch
    std::shared_ptr<ParameterTable> parameters;  // null if its code cannot be read
};

struct Module {
    bool alive;
    Device *device;
    std::unique_ptr<ptx::Source> source; // without one, it has any function that is asked for
    char *variables;                     // the source's global ones, in device memory
    std::deque<std::string> names;
    std::vector<Function *> functions;
    LoadedLibrary *twins;
    std::vector<char> globals; // its twins' __device__ variables while another's are resident
    std::shared_ptr<ParameterTable> parameters;
};

// It becomes a module in each context that uses it.
struct Library {
    bool alive;
    std::optional<std::string> ptx;
    std::array<Module *, max_devices> modules;
    std::array<uint64_t, max_devices> context_ids;
    std::deque<std::string> names;
    std::vector<Function *> kernels;
    std::shared_ptr<ParameterTable> parameters;
};

CUresult load_module(Device &device, const void *image, Module **module);
CUresult unload_module(Module &module);
void unload_modules(Device &device);
Module *find_module(const void *handle);
CUresult get_function(Module &module, const char *name, Function **function);
// Either result may be null.
CUresult get_variable(const Module &module, const char *name, CUdeviceptr *address, size_t *bytes);
Function *find_function(const void *handle);
int attribute_of(const Function &function, CUfunction_attribute which);
// `bytes` may be null.
CUresult get_parameter(const Function &function, size_t index, size_t *offset, size_t *bytes);

CUresult load_library(const void *image, Library **library);
CUresult unload_library(Library &library);
Library *find_library(const void *handle);
CUresult get_kernel(Library &library, const char *name, Function **kernel);
CUresult library_in_context(Library &library, Device &device, Module **module);

// One that the runtime has registered. The name must outlive the kernel.
Function *new_kernel(const char *name, std::shared_ptr<ParameterTable> parameters);
CUresult kernel_in_context(const Function &kernel, Device &device, Function **function);

} // namespace sim
