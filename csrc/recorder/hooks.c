#include "hooks.h"
#include "os/imports.h"
#include "os/system.h"
#include "redirect.h"

#include <stdatomic.h>
#include <string.h>

/* PyTorch needs about 270, and CuPy about 400 more. Their extensions share them. */
enum { MAX_HOOKS = 1024 };

/* Python's own loads are rescanned at once. This catches those that native code makes. */
enum { CALLS_PER_RESCAN = 256 };

static Hook hooks[MAX_HOOKS];
static atomic_int hook_count, missed;
static _Atomic(HookSet) chosen;

/* The loader is never called under it: a library's constructor can look a function up. */
static Lock adding = LOCK_INITIALIZER;

static bool is_chosen(const Hook *hook)
{
    HookSet set = atomic_load_explicit(&chosen, memory_order_relaxed);
    return set == HOOKS_ALL || (set == HOOKS_FOR_GRAPHS && hook->symbol->role == ROLE_GRAPH_CALL);
}

__attribute__((noinline)) static int dispatch(CALL_PARAMETERS, double number)
{
#define WORD(i) word##i
#define FLOAT(i) float##i
    const Arguments arguments = {{EACH_WORD(WORD)}, {EACH_FLOAT(FLOAT)}};
    /* Reading the count is what makes a new hook's fields visible to this thread. */
    const Hook *hook = &hooks[(int)number < hook_count ? (int)number : 0];
    /* A library may have copied the hook's address, and call it after the slot is restored. */
    if (!is_chosen(hook))
        return call_forward(hook, &arguments);
    static _Thread_local unsigned calls;
    if (++calls % CALLS_PER_RESCAN == 0)
        redirect_try_rescan();
    return call_and_record(hook, &arguments);
}

/* Each hook needs an address of its own. They are numbered in octal, to be made by pasting. The
 * number travels in the one float register that is left, so that an entrance is only a jump. */
#define EIGHT(X, n) X(n##0) X(n##1) X(n##2) X(n##3) X(n##4) X(n##5) X(n##6) X(n##7)
#define SIXTY_FOUR(X, n)                                                                           \
    EIGHT(X, n##0)                                                                                 \
    EIGHT(X, n##1)                                                                                 \
    EIGHT(X, n##2) EIGHT(X, n##3) EIGHT(X, n##4) EIGHT(X, n##5) EIGHT(X, n##6) EIGHT(X, n##7)
#define QUARTER(X, a, b, c, d) SIXTY_FOUR(X, a) SIXTY_FOUR(X, b) SIXTY_FOUR(X, c) SIXTY_FOUR(X, d)
#define EACH_HOOK(X)                                                                               \
    QUARTER(X, 000, 001, 002, 003)                                                                 \
    QUARTER(X, 004, 005, 006, 007) QUARTER(X, 010, 011, 012, 013) QUARTER(X, 014, 015, 016, 017)

#define DEFINE_ENTRANCE(n)                                                                         \
    static int entrance_##n(CALL_PARAMETERS)                                                       \
    {                                                                                              \
        return dispatch(EACH_WORD(WORD), EACH_FLOAT(FLOAT), n);                                    \
    }
EACH_HOOK(DEFINE_ENTRANCE)

#define LIST_ENTRANCE(n) entrance_##n,
static int (*const entrances[MAX_HOOKS])(CALL_PARAMETERS) = {EACH_HOOK(LIST_ENTRANCE)};

static bool strip_suffix(char *name, const char *suffix)
{
    size_t length = strlen(name);
    bool has_it = length > strlen(suffix) && strcmp(name + length - strlen(suffix), suffix) == 0;
    if (has_it)
        name[length - strlen(suffix)] = '\0';
    return has_it;
}

bool hook_describe(Hook *wanted, const char *name)
{
    if (!symbol_has_known_prefix(name) || strnlen(name, sizeof wanted->name) == sizeof wanted->name)
        return false;
    *wanted = (Hook){0};
    memcpy(wanted->name, name, strlen(name) + 1);
    wanted->per_thread = strip_suffix(wanted->name, "_ptsz") || strip_suffix(wanted->name, "_ptds");
    wanted->symbol = symbol_find(wanted->name);
    return wanted->symbol;
}

const Hook *hooks_entered_at(const void *address)
{
    for (int i = 0; i < hook_count; i++) {
        if ((const void *)entrances[i] == address)
            return &hooks[i];
    }
    return NULL;
}

static const Hook *find(const Hook *wanted)
{
    for (int i = 0; i < hook_count; i++) {
        if (hooks[i].target == wanted->target && hooks[i].per_thread == wanted->per_thread)
            return &hooks[i];
    }
    return hooks_entered_at((void *)wanted->target); /* a library that was visited twice */
}

static void resolve_helpers(Hook *wanted, const Library *importer)
{
    const void *target = (void *)wanted->target;
#define RESOLVE(field, name)                                                                       \
    wanted->field = (__typeof__(wanted->field))(importer ? imports_resolve(importer, name, NULL)   \
                                                         : library_symbol_beside(target, name))
    /* This keeps the target's library loaded, so that no other function comes to have its address.
     */
    if (!importer)
        (void)library_symbol_beside(target, wanted->name);
    if (wanted->symbol->stream_getter)
        RESOLVE(get_stream, wanted->symbol->stream_getter);
    if (strstr(wanted->name, "cuda")) {
        RESOLVE(get_device, "cudaGetDevice");
        RESOLVE(get_function, "cudaGetFuncBySymbol");
        RESOLVE(peek_error, "cudaPeekAtLastError");
        RESOLVE(take_error, "cudaGetLastError");
    }
}

const Hook *hooks_add(Hook *wanted, const Library *importer)
{
    const Hook *hook = find(wanted);
    if (hook)
        return hook;
    resolve_helpers(wanted, importer);
    lock_acquire(&adding);
    hook = find(wanted);
    if (!hook && hook_count < MAX_HOOKS) {
        hooks[hook_count] = *wanted;
        hook = &hooks[hook_count++];
    }
    lock_release(&adding);
    missed += !hook;
    return hook;
}

void *hook_address(const Hook *hook)
{
    return (void *)(is_chosen(hook) ? entrances[hook - hooks] : hook->target);
}

HookSet hooks_choose(HookSet set)
{
    return atomic_exchange(&chosen, set);
}

HookSet hooks_chosen(void)
{
    return chosen;
}

int hooks_missed(void)
{
    return missed;
}

void hooks_before_fork(void)
{
    lock_acquire(&adding);
}

void hooks_after_fork(void)
{
    lock_release(&adding);
}
