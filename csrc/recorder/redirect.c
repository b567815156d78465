#include "redirect.h"
#include "calls.h"
#include "os/imports.h"
#include "os/system.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

/* PyTorch needs about 100, and its extensions share them. */
enum { MAX_HOOKS = 256 };

/* Python's own loads are rescanned at once. This catches those that native code makes. */
enum { CALLS_PER_RESCAN = 256 };

typedef struct Redirect {
    ImportSlot slot;
    int hook;
    struct Redirect *next;
} Redirect;

static Hook hooks[MAX_HOOKS];
static atomic_int hook_count;
static atomic_bool enabled;

/* Guards the list of redirects, and the scans. */
static Lock patching = LOCK_INITIALIZER;
static Redirect *redirects;
static int failures;

static bool redirect_import(const Library *library, const char *name, ImportSlot slot);

__attribute__((noinline)) static int dispatch(CALL_PARAMETERS, double number)
{
#define WORD(i) word##i
#define FLOAT(i) float##i
    const Arguments arguments = {{EACH_WORD(WORD)}, {EACH_FLOAT(FLOAT)}};
    /* Reading the count is what makes a new hook's fields visible to this thread. */
    const Hook *hook = &hooks[(int)number < hook_count ? (int)number : 0];
    /* A library may have copied the hook's address, and call it after the slot is restored. */
    if (!atomic_load_explicit(&enabled, memory_order_relaxed))
        return call_forward(hook, &arguments);
    static _Thread_local unsigned calls;
    /* Only try: this may be a library's constructor, which holds the lock that a scan needs. */
    if (++calls % CALLS_PER_RESCAN == 0 && lock_try(&patching)) {
        if (enabled)
            imports_scan(redirect_import);
        lock_release(&patching);
    }
    return call_and_record(hook, &arguments);
}

/* Each hook needs an address of its own. They are numbered in octal, to be made by pasting. The
 * number travels in the one float register that is left, so that an entrance is only a jump. */
#define EIGHT(X, n) X(n##0) X(n##1) X(n##2) X(n##3) X(n##4) X(n##5) X(n##6) X(n##7)
#define SIXTY_FOUR(X, n)                                                                           \
    EIGHT(X, n##0)                                                                                 \
    EIGHT(X, n##1)                                                                                 \
    EIGHT(X, n##2) EIGHT(X, n##3) EIGHT(X, n##4) EIGHT(X, n##5) EIGHT(X, n##6) EIGHT(X, n##7)
#define EACH_HOOK(X) SIXTY_FOUR(X, 00) SIXTY_FOUR(X, 01) SIXTY_FOUR(X, 02) SIXTY_FOUR(X, 03)

#define DEFINE_ENTRANCE(n)                                                                         \
    static int entrance_##n(CALL_PARAMETERS)                                                       \
    {                                                                                              \
        return dispatch(EACH_WORD(WORD), EACH_FLOAT(FLOAT), n);                                    \
    }
EACH_HOOK(DEFINE_ENTRANCE)

#define LIST_ENTRANCE(n) entrance_##n,
static int (*const entrances[MAX_HOOKS])(CALL_PARAMETERS) = {EACH_HOOK(LIST_ENTRANCE)};

static void write_redirect(const Redirect *redirect, bool enable)
{
    void *value = (void *)(enable ? entrances[redirect->hook] : hooks[redirect->hook].target);
    if (!imports_write(redirect->slot, value))
        failures++;
}

/* Returns the hook's number, or -1. */
static int find_hook(Hook *wanted, const Library *library)
{
    for (int i = 0; i < hook_count; i++) {
        /* The second: a library that was visited twice still holds our own address. */
        if (hooks[i].target == wanted->target || entrances[i] == wanted->target)
            return i;
    }
    if (hook_count == MAX_HOOKS)
        return -1;
#define RESOLVE(field, name)                                                                       \
    wanted->field = (__typeof__(wanted->field))imports_resolve(library, name, NULL)
    if (wanted->symbol->stream_getter)
        RESOLVE(get_stream, wanted->symbol->stream_getter);
    if (strstr(wanted->name, "cuda")) {
        RESOLVE(get_device, "cudaGetDevice");
        RESOLVE(get_function, "cudaGetFuncBySymbol");
        RESOLVE(peek_error, "cudaPeekAtLastError");
        RESOLVE(take_error, "cudaGetLastError");
    }
    hooks[hook_count] = *wanted;
    return hook_count++;
}

static bool redirect_import(const Library *library, const char *name, ImportSlot slot)
{
    Hook wanted = {0};
    size_t length = strnlen(name, sizeof wanted.name);
    if (length == sizeof wanted.name)
        return false;
    wanted.per_thread = length > 5 && strcmp(name + length - 5, "_ptsz") == 0;
    memcpy(wanted.name, name, wanted.per_thread ? length - 5 : length);
    wanted.symbol = symbol_find(wanted.name);
    if (!wanted.symbol)
        return false;
    wanted.target = (__typeof__(wanted.target))imports_resolve(library, name, &slot);
    if (!wanted.target)
        return false;

    int hook = find_hook(&wanted, library);
    Redirect *redirect = hook < 0 ? NULL : malloc(sizeof *redirect);
    if (!redirect) {
        failures++;
        return false;
    }
    *redirect = (Redirect){slot, hook, redirects};
    redirects = redirect;
    write_redirect(redirect, true);
    return true;
}

int redirect_enable(bool enable)
{
    lock_acquire(&patching);
    failures = 0;
    if (atomic_exchange(&enabled, enable) != enable) {
        for (const Redirect *redirect = redirects; redirect; redirect = redirect->next)
            write_redirect(redirect, enable);
    }
    if (enable)
        imports_scan(redirect_import);
    int failed = failures;
    lock_release(&patching);
    return failed;
}

void redirect_rescan(void)
{
    lock_acquire(&patching);
    if (enabled)
        imports_scan(redirect_import);
    lock_release(&patching);
}

void redirect_before_fork(void)
{
    lock_acquire(&patching);
}

void redirect_after_fork(void)
{
    lock_release(&patching);
}
