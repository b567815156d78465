#include "modules.h"

#include <algorithm>
#include <cstdio>
#include <utility>

#include "calls.h"
#include "capture.h"
#include "kernels.h"
#include "memory.h"
#include "pool.h"

namespace sim
{

namespace
{

auto &modules = *new Pool<Module, 1U << 16U>;
auto &libraries = *new Pool<Library, 1U << 16U>;
auto &functions = *new Pool<Function, 1U << 20U>;

// It holds the kernels that the runtime registers.
Library &registered = *new Library{};

std::optional<std::string> ptx_of(const char *image)
{
    if (strncmp(image, "\177ELF", 4) == 0) {
        return ptx::ptx_in_cubin(image);
    }
    const bool is_fatbin = strncmp(image, "\x50\xed\x55\xba", 4) == 0 ||
                           strncmp(image, "\xb1\x43\x62\x46", 4) == 0; // or its wrapper
    return is_fatbin ? std::nullopt : std::optional<std::string>(image);
}

std::shared_ptr<ParameterTable> parameters_of(const char *image)
{
    return strncmp(image, "\177ELF", 4) == 0
               ? std::make_shared<ParameterTable>(ParameterTable::of_cubin(image))
               : nullptr;
}

// As major * 10 + minor.
long newest_ptx_version()
{
    const long major = state.settings.driver_version / 1000;
    const long minor = state.settings.driver_version % 1000 / 10;
    // CUDA 12.6 kept ISA 8.5, so later 12.x releases are one behind their own number.
    return (major - 4) * 10 + minor - (major == 12 && minor >= 6 ? 1 : 0);
}

// What the driver's compiler asks of PTX. A cubin has been compiled already.
CUresult check_for_compiling(const ptx::Source &source)
{
    if (source.version > newest_ptx_version()) {
        return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
    }
    return source.target == 0 || source.target > state.settings.capability ? CUDA_ERROR_INVALID_PTX
                                                                           : CUDA_SUCCESS;
}

Function *add_function(std::vector<Function *> &list, const char *name)
{
    Function *function = functions.take();
    if (function != nullptr) {
        *function = {true,  name,    nullptr, nullptr, max_block_threads,
                     false, nullptr, nullptr, {},      {}};
        list.push_back(function);
    }
    return function;
}

// Finds the function of that name, or makes one that is known by its name alone.
CUresult find_or_add(std::vector<Function *> &list, std::deque<std::string> &names,
                     const char *name, bool may_add, Function **function)
{
    if (name == nullptr || function == nullptr) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    const auto found = std::find_if(list.begin(), list.end(), [&](const Function *candidate) {
        return strcmp(candidate->name, name) == 0;
    });
    if (found == list.end() && !may_add) {
        return CUDA_ERROR_NOT_FOUND;
    }
    *function = found != list.end() ? *found : add_function(list, names.emplace_back(name).c_str());
    return *function != nullptr ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult add_kernel(Module &module, const ptx::Routine &routine)
{
    const HostKernel *twin = find_host_kernel(routine.name, &module.twins);
    if (twin != nullptr &&
        (routine.parameters.size() != 1 || routine.parameter_bytes != twin->parameter_bytes)) {
        (void)fprintf(stderr,
                      "cudasim: %s takes one struct of %zu bytes in its source, but not in "
                      "this PTX. Is the PTX out of date?\n",
                      routine.name.c_str(), twin->parameter_bytes);
        return CUDA_ERROR_INVALID_PTX;
    }
    Function *function = add_function(module.functions, routine.name.c_str());
    if (function == nullptr) {
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    const bool is_shipped = routine.name.rfind("cudadbg_", 0) == 0;
    function->module = &module;
    function->max_threads = routine.max_threads;
    function->is_own = twin != nullptr;
    function->host_twin = is_shipped && state.settings.ptx != 0 ? nullptr : twin;
    function->ptx = &routine;
    return CUDA_SUCCESS;
}

CUresult read_ptx(Module &module, const std::string &text)
{
    if (text.find(".version") == std::string::npos) {
        return CUDA_ERROR_INVALID_IMAGE;
    }
    module.source = std::make_unique<ptx::Source>();
    ptx::Source &source = *module.source;
    source.text = text;
    try {
        ptx::parse(source);
    } catch (const ptx::Unsupported &problem) {
        (void)fprintf(stderr, "cudasim: cannot read this PTX: %s\n", problem.what());
        return CUDA_ERROR_INVALID_PTX;
    }
    if (source.global_bytes != 0) {
        TRY(map_variables(*module.device, source.global_bytes, &module.variables));
        ptx::initialise_globals(source, module.variables);
    }
    for (const ptx::Routine &routine : source.routines) {
        if (routine.is_kernel && routine.has_body) {
            TRY(add_kernel(module, routine));
        }
    }
    return CUDA_SUCCESS;
}

void give_back(std::vector<Function *> &list)
{
    for (Function *function : std::exchange(list, {})) {
        function->program = nullptr;
        functions.give_back(function);
    }
}

void remove(Module &module)
{
    give_back(module.functions);
    forget_globals(module);
    if (module.variables != nullptr) {
        unmap_variables(module.variables);
    }
    module = {};
    modules.give_back(&module);
}

CUresult new_module(Device &device, const std::optional<std::string> &ptx, bool must_compile,
                    Module **module)
{
    Module *loaded = modules.take();
    if (loaded == nullptr) {
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    loaded->device = &device;
    CUresult result = ptx ? read_ptx(*loaded, *ptx) : CUDA_SUCCESS;
    if (result == CUDA_SUCCESS && must_compile) {
        result = check_for_compiling(*loaded->source);
    }
    if (result != CUDA_SUCCESS) {
        remove(*loaded);
        return result;
    }
    *module = loaded;
    return CUDA_SUCCESS;
}

} // namespace

CUresult load_module(Device &device, const void *image, Module **module)
{
    if (image == nullptr || module == nullptr) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    TRY(refuse_load(device));
    const char *bytes = static_cast<const char *>(image);
    const std::optional<std::string> ptx = ptx_of(bytes);
    TRY(new_module(device, ptx, ptx && *ptx == bytes, module));
    (*module)->parameters = parameters_of(bytes);
    return CUDA_SUCCESS;
}

CUresult unload_module(Module &module)
{
    settle(); // its kernels may still be queued
    remove(module);
    return CUDA_SUCCESS;
}

void unload_modules(Device &device)
{
    for (Module &module : modules) {
        if (module.alive && module.device == &device) {
            remove(module);
        }
    }
}

Module *find_module(const void *handle)
{
    return modules.find(handle);
}

CUresult get_function(Module &module, const char *name, Function **function)
{
    TRY(find_or_add(module.functions, module.names, name, module.source == nullptr, function));
    (*function)->module = &module;
    (*function)->parameters = module.parameters;
    return CUDA_SUCCESS;
}

CUresult get_variable(const Module &module, const char *name, CUdeviceptr *address, size_t *bytes)
{
    if (module.source == nullptr) {
        return CUDA_ERROR_NOT_FOUND;
    }
    for (const ptx::Variable &candidate : module.source->variables) {
        if (candidate.space == ptx::Space::global && !candidate.is_external &&
            candidate.name == name) {
            put(address, reinterpret_cast<uintptr_t>(module.variables) + candidate.offset);
            put(bytes, candidate.bytes);
            return CUDA_SUCCESS;
        }
    }
    return CUDA_ERROR_NOT_FOUND;
}

Function *find_function(const void *handle)
{
    return functions.find(handle);
}

int attribute_of(const Function &function, CUfunction_attribute which)
{
    if (which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) {
        return static_cast<int>(function.max_threads);
    }
    return which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0;
}

CUresult get_parameter(const Function &function, size_t index, size_t *offset, size_t *bytes)
{
    std::vector<Parameter> in_ptx;
    const std::vector<Parameter> *parameters = nullptr;
    if (function.ptx != nullptr) {
        for (const ptx::Variable *parameter : function.ptx->parameters) {
            in_ptx.push_back({parameter->offset, parameter->bytes});
        }
        parameters = &in_ptx;
    } else if (function.parameters != nullptr) {
        parameters = function.parameters->find(function.name, state.settings.capability);
    }
    if (parameters == nullptr) {
        return CUDA_ERROR_NOT_SUPPORTED;
    }
    if (index >= parameters->size()) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    put(bytes, (*parameters)[index].bytes);
    return put(offset, (*parameters)[index].offset);
}

CUresult load_library(const void *image, Library **library)
{
    if (image == nullptr || library == nullptr) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    *library = libraries.take();
    if (*library == nullptr) {
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    (*library)->ptx = ptx_of(static_cast<const char *>(image));
    (*library)->parameters = parameters_of(static_cast<const char *>(image));
    return CUDA_SUCCESS;
}

CUresult unload_library(Library &library)
{
    for (const Device *device : state.visible) {
        if (device->context_id != 0 && library.context_ids[device->ordinal] == device->context_id) {
            unload_module(*library.modules[device->ordinal]);
        }
    }
    give_back(library.kernels);
    library = {};
    libraries.give_back(&library);
    return CUDA_SUCCESS;
}

Library *find_library(const void *handle)
{
    return libraries.find(handle);
}

CUresult get_kernel(Library &library, const char *name, Function **kernel)
{
    const bool may_exist = !library.ptx || library.ptx->find(name) != std::string::npos;
    TRY(find_or_add(library.kernels, library.names, name, may_exist, kernel));
    (*kernel)->library = &library;
    (*kernel)->parameters = library.parameters;
    return CUDA_SUCCESS;
}

CUresult library_in_context(Library &library, Device &device, Module **module)
{
    if (library.context_ids[device.ordinal] != device.context_id) {
        TRY(new_module(device, library.ptx, false, &library.modules[device.ordinal]));
        library.modules[device.ordinal]->parameters = library.parameters;
        library.context_ids[device.ordinal] = device.context_id;
    }
    *module = library.modules[device.ordinal];
    return CUDA_SUCCESS;
}

Function *new_kernel(const char *name, std::shared_ptr<ParameterTable> parameters)
{
    Function *kernel = add_function(registered.kernels, name);
    if (kernel != nullptr) {
        kernel->library = &registered;
        kernel->parameters = std::move(parameters);
    }
    return kernel;
}

CUresult kernel_in_context(const Function &kernel, Device &device, Function **function)
{
    Module *module = nullptr;
    TRY(library_in_context(*kernel.library, device, &module));
    TRY(get_function(*module, kernel.name, function));
    (*function)->parameters = kernel.parameters;
    return CUDA_SUCCESS;
}

} // namespace sim
