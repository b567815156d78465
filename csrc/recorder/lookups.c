#include "gpu/driver.h"

#include "hooks.h"
#include "lookups.h"
#include "os/system.h"
#include "redirect.h"

/* These make a last call a jump, whatever the build's flags. */
#if __has_attribute(musttail)
#define JUMPS_AT_ITS_END
#define JUMP_TO __attribute__((musttail)) return
#else
#define JUMPS_AT_ITS_END                                                                           \
    __attribute__((optimize("O2", "optimize-sibling-calls"), no_sanitize("address", "thread")))
#define JUMP_TO return
#endif

typedef void *(*FindSymbol)(void *library, const char *name);

/* Within these versions of CUDA, a listed name never changes the arguments that are read. */
enum { ASKED_VERSION = 12000, LAST_KNOWN_VERSION = 13999 };

/* The loader's own, or that of a tool that stands in front of it. */
static _Atomic(FindSymbol) real_dlsym;

static void *hook_for(Hook *wanted, void *function)
{
    wanted->target = (__typeof__(wanted->target))function;
    const Hook *hook = hooks_add(wanted, NULL);
    libraries_clear_error();
    return hook ? hook_address(hook) : function;
}

/* NULL if the loader must answer the caller itself. */
__attribute__((noinline)) static void *find_hook(void *library, const char *name)
{
    if (hooks_chosen() != HOOKS_ALL || system_means_next_library(library))
        return NULL;
    /* XLA is loaded by native code, and this is the first thing that is asked of it. */
    if (strcmp(name, "GetPjrtApi") == 0)
        redirect_try_rescan();
    Hook wanted;
    void *function = hook_describe(&wanted, name) ? real_dlsym(library, name) : NULL;
    return function ? hook_for(&wanted, function) : NULL;
}

/* The loader searches from the library that calls it, so it must be reached by a jump. */
JUMPS_AT_ITS_END static void *find_symbol(void *library, const char *name)
{
    void *hook = find_hook(library, name);
    if (hook)
        return hook;
    FindSymbol real = real_dlsym;
    JUMP_TO real(library, name);
}

void *lookups_stand_in(void *real)
{
    FindSymbol first = NULL;
    bool is_same = atomic_compare_exchange_strong(&real_dlsym, &first, (FindSymbol)real) ||
                   (void *)first == real;
    return is_same ? (void *)find_symbol : NULL;
}

/* (name, &function, version, flags), and in the later form &status. */
int lookups_get_proc_address(const Hook *hook, const Arguments *arguments)
{
    int result = call_forward(hook, arguments);
    const char *name = (const char *)arguments->words[0];
    void **function = (void **)arguments->words[1];
    Hook wanted;
    if (result || !name || !function || !*function || !hook_describe(&wanted, name))
        return result;
    wanted.per_thread = arguments->words[3] & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
    /* The exported name says which form of the function this is. */
    const char *exported = library_name_at(*function);
    bool is_known = exported && strncmp(exported, name, strlen(name)) == 0
                        ? hook_describe(&wanted, exported)
                        : (int)arguments->words[2] <= LAST_KNOWN_VERSION;
    if (is_known)
        *function = hook_for(&wanted, *function);
    return result;
}

static void *driver_symbol(const char *name)
{
    void *library = system_library("libcuda.so.1", false);
    return library ? system_symbol(library, name) : NULL;
}

void *lookups_launch_function(void)
{
    return driver_symbol("cuLaunchKernel");
}

/* The functions that must be seen together, or not at all. */
static const char *const essential[] = {
    "cuLaunchKernel",
    "cuLaunchKernelEx",
    "cuLaunchCooperativeKernel",
    "cuGraphLaunch",
    "cuStreamEndCapture",
    "cuStreamBeginCapture",
    "cuStreamSynchronize",
    "cuModuleUnload",
    "cuLibraryUnload",
    "cuGetProcAddress",
    "cuGraphExecUpdate",
    "cuGraphClone",
    "cuGraphDestroy",
    "cuGraphExecDestroy",
    "cuGraphInstantiateWithFlags",
    "cuGraphInstantiateWithParams",
};
enum { ESSENTIAL_COUNT = sizeof essential / sizeof *essential };

/* Each name's legacy form, then its per-thread form. */
static _Atomic(void *) essential_addresses[ESSENTIAL_COUNT][2];
static atomic_bool has_asked;

static void ask_for_addresses(void)
{
    CUresult (*ask)(const char *, void **, int, cuuint64_t) =
        (__typeof__(ask))driver_symbol("cuGetProcAddress");
    for (int i = 0; ask && i < 2 * ESSENTIAL_COUNT; i++) {
        void *address = NULL;
        cuuint64_t flags = i % 2 ? CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM
                                 : CU_GET_PROC_ADDRESS_LEGACY_STREAM;
        if (ask(essential[i / 2], &address, ASKED_VERSION, flags) == CUDA_SUCCESS)
            essential_addresses[i / 2][i % 2] = address;
    }
    has_asked = ask;
}

bool lookups_describe_unexported(Hook *wanted, const void *address)
{
    if (!has_asked)
        ask_for_addresses();
    for (int i = 0; i < 2 * ESSENTIAL_COUNT; i++) {
        if (essential_addresses[i / 2][i % 2] == address &&
            hook_describe(wanted, essential[i / 2])) {
            wanted->per_thread = i % 2;
            return true;
        }
    }
    return false;
}
