#include "modules.h"

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "identity.h"
#include "kernels.h"
#include "launches.h"
#include "pool.h"

namespace sim
{

namespace
{

auto &modules = *new Pool<Module, 1U << 16U>;
auto &functions = *new Pool<Function, 1U << 20U>;

constexpr size_t absent = std::string_view::npos;
constexpr size_t max_shared_bytes = 163 * 1024;

bool is_binary(const char *image)
{
    return strncmp(image, "\177ELF", 4) == 0 || strncmp(image, "\x50\xed\x55\xba", 4) == 0 ||
           strncmp(image, "\xb1\x43\x62\x46", 4) == 0; // a cubin, a fatbin, a fatbin's wrapper
}

// 0 if the key is not there. The text must be part of a C string.
long number_after(std::string_view text, std::string_view key)
{
    const size_t at = text.find(key);
    return at == absent ? 0 : strtol(text.data() + at + key.size(), nullptr, 10);
}

// As major * 10 + minor.
long newest_ptx_version()
{
    const long major = state.settings.driver_version / 1000;
    const long minor = state.settings.driver_version % 1000 / 10;
    // CUDA 12.6 kept ISA 8.5, so later 12.x releases are one behind their own number.
    return (major - 4) * 10 + minor - (major == 12 && minor >= 6 ? 1 : 0);
}

CUresult check_ptx_header(std::string_view ptx)
{
    const size_t version_at = ptx.find(".version");
    if (version_at == absent) {
        return CUDA_ERROR_INVALID_IMAGE;
    }
    const std::string_view header = ptx.substr(version_at);
    const long version =
        number_after(header, ".version") * 10 + number_after(header.substr(1), ".");
    if (version > newest_ptx_version()) {
        return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
    }
    const long target = number_after(header, "sm_");
    return target == 0 || target > state.settings.capability ? CUDA_ERROR_INVALID_PTX
                                                             : CUDA_SUCCESS;
}

// `declaration` runs from an entry's name to its body.
CUresult add_entry(Module &module, std::string_view declaration)
{
    const std::string name(declaration.substr(0, declaration.find_first_of("( \t\n")));
    const HostKernel *twin = find_host_kernel(name, &module.library);
    if (twin != nullptr) {
        const bool has_one_parameter = declaration.find(".param") == declaration.rfind(".param");
        const auto bytes = static_cast<size_t>(number_after(declaration, "["));
        if (!has_one_parameter || bytes != twin->parameter_bytes) {
            (void)fprintf(stderr,
                          "cudasim: %s takes one struct of %zu bytes in its source, but not in "
                          "this PTX. Is the PTX out of date?\n",
                          name.c_str(), twin->parameter_bytes);
            return CUDA_ERROR_INVALID_PTX;
        }
    }
    const auto bound = static_cast<unsigned>(number_after(declaration, ".maxntid"));
    const unsigned max_threads = twin != nullptr && bound != 0 ? bound : max_block_threads;
    module.entries.push_back(new Module::Entry{name, twin, max_threads, nullptr});
    return CUDA_SUCCESS;
}

CUresult parse_ptx(Module &module, std::string_view ptx)
{
    constexpr std::string_view keyword = ".entry ";
    TRY(check_ptx_header(ptx));
    for (size_t at = ptx.find(keyword); at != absent; at = ptx.find(keyword, at)) {
        at += keyword.size();
        TRY(add_entry(module, ptx.substr(at, ptx.find('{', at) - at)));
    }
    return CUDA_SUCCESS;
}

void remove(Module &module)
{
    for (const Module::Entry *entry : module.entries) {
        if (entry->function != nullptr) {
            functions.give_back(entry->function);
        }
        delete entry;
    }
    module.entries.clear();
    forget_globals(module);
    modules.give_back(&module);
}

bool fits(const LaunchShape &shape, unsigned max_threads)
{
    const auto &[grid, block, shared_bytes] = shape;
    // Zero wraps round, and so fails too.
    return grid.x - 1 < INT32_MAX && grid.y - 1 < 65535 && grid.z - 1 < 65535 &&
           block.x - 1 < 1024 && block.y - 1 < 1024 && block.z - 1 < 64 &&
           block.x * block.y * block.z <= max_threads && shared_bytes <= max_shared_bytes;
}

const void *find_parameter(size_t bytes, void **parameters, void **extra)
{
    if (parameters != nullptr) {
        return extra == nullptr ? parameters[0] : nullptr;
    }
    const void *buffer = nullptr;
    size_t buffer_bytes = 0;
    for (; extra != nullptr && extra[0] != CU_LAUNCH_PARAM_END; extra += 2) {
        if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER) {
            buffer = extra[1];
        } else if (extra[0] == CU_LAUNCH_PARAM_BUFFER_SIZE) {
            buffer_bytes = *static_cast<size_t *>(extra[1]);
        }
    }
    return buffer_bytes == bytes ? buffer : nullptr;
}

} // namespace

CUresult load_module(Device &device, const void *image, Module **module)
{
    if (image == nullptr || module == nullptr) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    Module *loaded = modules.take();
    if (loaded == nullptr) {
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    const char *text = static_cast<const char *>(image);
    loaded->device = &device;
    loaded->library = nullptr;
    loaded->is_ptx = !is_binary(text);
    const CUresult result = loaded->is_ptx ? parse_ptx(*loaded, text) : CUDA_SUCCESS;
    if (result != CUDA_SUCCESS) {
        remove(*loaded);
        return result;
    }
    *module = loaded;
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

Function *find_function(const void *handle)
{
    return functions.find(handle);
}

Function *new_kernel(const char *name)
{
    Function *kernel = functions.take();
    if (kernel != nullptr) {
        *kernel = {true, name, nullptr, nullptr, max_block_threads};
    }
    return kernel;
}

CUresult get_function(Module &module, const char *name, Function **function)
{
    if (name == nullptr || function == nullptr) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    Module::Entry *entry = nullptr;
    for (Module::Entry *candidate : module.entries) {
        entry = candidate->name == name ? candidate : entry;
    }
    if (entry == nullptr) {
        if (module.is_ptx) {
            return CUDA_ERROR_NOT_FOUND;
        }
        entry = new Module::Entry{name, nullptr, max_block_threads, nullptr};
        module.entries.push_back(entry);
    }
    if (entry->function == nullptr) {
        entry->function = functions.take();
        if (entry->function == nullptr) {
            return CUDA_ERROR_OUT_OF_MEMORY;
        }
        *entry->function = {true, entry->name.c_str(), &module, entry->host_twin,
                            entry->max_threads};
    }
    *function = entry->function;
    return CUDA_SUCCESS;
}

CUresult kernel_in_context(const Function &kernel, Device &device, Function **function)
{
    static std::array<Module *, max_devices> holders;
    Module *&holder = holders[device.ordinal];
    if (holder == nullptr || !holder->alive || holder->device != &device || holder->is_ptx) {
        TRY(load_module(device, "\177ELF", &holder));
    }
    return get_function(*holder, kernel.name, function);
}

CUresult launch_function(const Function &function, const LaunchShape &shape, const void *stream,
                         void **parameters, void **extra)
{
    Stream *queue = nullptr;
    TRY(find_stream(stream, &queue));
    if (queue->device != thread.context ||
        (function.module != nullptr && function.module->device != thread.context)) {
        return CUDA_ERROR_INVALID_HANDLE;
    }
    if (!fits(shape, function.max_threads)) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    if (function.host_twin == nullptr) {
        return launch(*queue, Launch::kernel, function.name);
    }
    const size_t bytes = function.host_twin->parameter_bytes;
    const char *parameter = static_cast<const char *>(find_parameter(bytes, parameters, extra));
    if (parameter == nullptr) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    Work *work = new_work(Work::Kind::kernel);
    work->data.assign(parameter, parameter + bytes);
    work->module = function.module;
    work->kernel = function.host_twin;
    work->grid = shape.grid;
    work->block = shape.block;
    return launch(*queue, Launch::own_kernel, function.name, work);
}

} // namespace sim
