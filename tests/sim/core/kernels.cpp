#include "kernels.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "memory.h"
#include "modules.h"
#include "pool.h"

namespace sim
{

struct LoadedLibrary {
    KernelLibrary exports;
    std::vector<char> fresh_globals;
    Module *resident; // whose __device__ variables the library holds now
};

namespace
{

Work *running = nullptr;
size_t stores_read = 0;

std::vector<LoadedLibrary> *load_libraries()
{
    auto *libraries = new std::vector<LoadedLibrary>;
    for (const std::string &path : split(getenv("CUDASIM_KERNELS"), ':')) {
        void *handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
        if (handle == nullptr) {
            (void)fprintf(stderr, "cudasim: %s\n", dlerror());
            abort();
        }
        const auto &exports = *static_cast<KernelLibrary *>(dlsym(handle, "cudasim_library"));
        libraries->push_back({exports, {exports.globals_begin, exports.globals_end}, nullptr});
    }
    return libraries;
}

// Each loaded module has its own __device__ variables, but the host code has only one set.
void make_resident(Module &module)
{
    LoadedLibrary &library = *module.twins;
    if (library.resident == &module) {
        return;
    }
    if (library.resident != nullptr) {
        library.resident->globals.assign(library.exports.globals_begin,
                                         library.exports.globals_end);
    }
    const auto &globals = module.globals.empty() ? library.fresh_globals : module.globals;
    std::copy(globals.begin(), globals.end(), library.exports.globals_begin);
    library.resident = &module;
}

// A store is announced before it happens, so its value is read at the next one, or at the end.
void read_stored_values()
{
    for (; stores_read < running->stores.size(); stores_read++) {
        HeldStore &store = running->stores[stores_read];
        memcpy(&store.value, store.on_device, store.size);
    }
}

void hold_store(const Region &region, size_t offset, size_t bytes)
{
    read_stored_values();
    for (size_t at = offset; at < offset + bytes; at += sizeof(uint64_t)) {
        running->stores.push_back({region.host + at, region.address + at, region.unpublished + at,
                                   std::min(sizeof(uint64_t), offset + bytes - at), 0});
    }
    for (size_t at = offset; at < offset + bytes; at++) {
        region.unpublished[at]++;
    }
}

void fetch_from_host(const Region &region, size_t offset, size_t bytes)
{
    read_stored_values();
    for (size_t at = offset; at < offset + bytes; at++) {
        if (region.unpublished[at] == 0) {
            region.address[at] = __atomic_load_n(region.host + at, __ATOMIC_RELAXED);
        }
    }
}

bool access(uintptr_t address, size_t bytes, bool is_store, Span *unwatched)
{
    const Region *region = find_region(address);
    if (region == nullptr || !region->mapped || !region->on_device().holds(address, bytes)) {
        return false;
    }
    if (region->kind == Memory::registered) {
        (is_store ? hold_store : fetch_from_host)(*region, region->offset_of(address), bytes);
        return true;
    }
    if (!region->is_reachable_from(*running->function->module->device)) {
        return false;
    }
    *unwatched = region->on_device();
    return true;
}

template <class Word>
bool publish_as(const HeldStore &store)
{
    if (store.size != sizeof(Word) || reinterpret_cast<uintptr_t>(store.host) % sizeof(Word) != 0) {
        return false;
    }
    Word word = 0;
    memcpy(&word, &store.value, sizeof word);
    __atomic_store_n(reinterpret_cast<Word *>(store.host), word, __ATOMIC_RELEASE);
    return true;
}

int run_twin(const Work &work)
{
    static char *const stacks = map_pages(max_block_threads * thread_stack_bytes);
    Module &module = *work.function->module;
    make_resident(module);
    const KernelRun run{
        work.function->host_twin, work.data.data(), work.grid, work.block, stacks, access};
    return module.twins->exports.run(&run);
}

int interpret(Work &work)
{
    ptx::Outcome outcome = ptx::run({work.function->program.get(), work.data.data(), work.grid,
                                     work.block, work.shared_bytes, access});
    work.printed = std::move(outcome.printed);
    work.errors = std::move(outcome.errors);
    return outcome.fault;
}

void show(const std::string &text, FILE *file)
{
    if (!text.empty()) {
        (void)fputs(text.c_str(), file);
        (void)fflush(file);
    }
}

} // namespace

const HostKernel *find_host_kernel(const std::string &name, LoadedLibrary **library)
{
    static std::vector<LoadedLibrary> &libraries = *load_libraries();
    for (LoadedLibrary &candidate : libraries) {
        for (const HostKernel *kernel = candidate.exports.kernels; kernel->name != nullptr;
             kernel++) {
            if (name == kernel->name) {
                *library = &candidate;
                return kernel;
            }
        }
    }
    return nullptr;
}

CUresult run_kernel(Work &work)
{
    running = &work;
    stores_read = 0;
    const int result = work.function->host_twin != nullptr ? run_twin(work) : interpret(work);
    read_stored_values();
    return static_cast<CUresult>(result);
}

// In the kernel's order and a word at a time, since another thread may be reading.
void publish_stores(const Work &work)
{
    for (const HeldStore &store : work.stores) {
        if (!publish_as<uint64_t>(store) && !publish_as<uint32_t>(store)) {
            const char *bytes = reinterpret_cast<const char *>(&store.value);
            for (size_t at = 0; at < store.size; at++) {
                __atomic_store_n(store.host + at, bytes[at], __ATOMIC_RELEASE);
            }
        }
    }
}

void publish_text(const Work &work)
{
    show(work.printed, stdout);
    show(work.errors, stderr);
}

void forget_output(Work &work)
{
    work.printed.clear();
    work.errors.clear();
    for (const HeldStore &store : work.stores) {
        for (size_t at = 0; at < store.size; at++) {
            store.unpublished[at]--;
        }
    }
    work.stores.clear();
}

void forget_globals(Module &module)
{
    module.globals.clear();
    if (module.twins != nullptr && module.twins->resident == &module) {
        module.twins->resident = nullptr;
    }
}

} // namespace sim
