#include "redirect.h"
#include "hooks.h"
#include "kept_functions.h"
#include "kernel_names.h"
#include "launchers.h"
#include "lookups.h"
#include "nodes.h"
#include "os/imports.h"
#include "os/system.h"
#include "plans.h"
#include "unseen.h"

#include <stdlib.h>
#include <string.h>

typedef struct Redirect {
    ImportSlot slot;
    const Hook *hook; /* NULL for dlsym and for autograd's functions */
    void *stand_in;   /* for those */
    void *original;
    struct Redirect *next;
} Redirect;

/* Guards the list of redirects, and the scans. */
static Lock patching = LOCK_INITIALIZER;
static Redirect *redirects;
static int failures;

static void write_redirect(const Redirect *redirect)
{
    void *value = redirect->original;
    if (redirect->hook)
        value = hook_address(redirect->hook);
    else if (hooks_chosen() == HOOKS_ALL)
        value = redirect->stand_in;
    if (!imports_write(redirect->slot, value))
        failures++;
}

static bool add_redirect(ImportSlot slot, const Hook *hook, void *stand_in, void *original)
{
    Redirect *redirect = malloc(sizeof *redirect);
    if (!redirect) {
        failures++;
        return false;
    }
    *redirect = (Redirect){slot, hook, stand_in, original, redirects};
    redirects = redirect;
    write_redirect(redirect);
    return true;
}

static bool redirect_dlsym(const Library *library, ImportSlot slot)
{
    void *original = imports_resolve(library, "dlsym", &slot);
    void *stand_in = original ? lookups_stand_in(original) : NULL;
    if (stand_in)
        return add_redirect(slot, NULL, stand_in, original);
    failures++;
    return false;
}

static bool redirect_autograd(const Library *library, const char *name, ImportSlot slot)
{
    for (NodeHook hook = 0; hook < NODE_HOOKS; hook++) {
        if (strcmp(name, node_hook_names[hook]) != 0)
            continue;
        void *original = imports_resolve(library, name, &slot);
        void *stand_in = nodes_stand_in(hook, original, library);
        return stand_in && add_redirect(slot, NULL, stand_in, original);
    }
    return false;
}

static bool redirect_import(const Library *library, const char *name, ImportSlot slot)
{
    if (name[0] == '_' && name[1] == 'Z')
        return redirect_autograd(library, name, slot);
    if (strcmp(name, "dlsym") == 0)
        return launcher_looks_up(library_path(library)) && redirect_dlsym(library, slot);
    Hook wanted;
    if (!hook_describe(&wanted, name) ||
        (wanted.symbol->role == ROLE_LOOKUP && !launcher_looks_up(library_path(library))))
        return false;
    void *original = imports_resolve(library, name, &slot);
    wanted.target = (__typeof__(wanted.target))original;
    const Hook *hook = original ? hooks_add(&wanted, library) : NULL;
    return hook && add_redirect(slot, hook, NULL, original);
}

static void update_kept_functions(const Library *library, void *unused)
{
    (void)unused;
    kept_functions_update(library);
}

static bool redirect_library(const Library *library)
{
    unseen_note_load(library);
    if (library_is_closed(library_path(library)))
        return false;
    /* Its imports come first, so that no look-up falls between the two. */
    bool kept = imports_visit(library, redirect_import);
    if (path_ends_with(library_path(library), "libtorch_cpu.so")) {
        for (NodeHook hook = 0; hook < NODE_HOOKS; hook++)
            kept |= imports_visit_own(library, node_hook_names[hook], redirect_autograd);
    }
    if (launcher_keeps_functions(library_path(library)))
        kept_functions_update(library);
    return kept;
}

int redirect_choose(HookSet set)
{
    lock_acquire(&patching);
    failures = 0;
    if (hooks_choose(set) != set) {
        /* Handles may be reused, and plans given other streams, while nothing is hooked. */
        kernel_names_doubt();
        plans_forget_all();
        for (const Redirect *redirect = redirects; redirect; redirect = redirect->next)
            write_redirect(redirect);
        libraries_visit(launcher_keeps_functions, update_kept_functions, NULL);
    }
    if (set == HOOKS_ALL)
        imports_scan(redirect_library);
    int failed = failures + hooks_missed();
    lock_release(&patching);
    return failed;
}

static void rescan_and_release(void)
{
    if (hooks_chosen() == HOOKS_ALL)
        imports_scan(redirect_library);
    lock_release(&patching);
}

void redirect_rescan(void)
{
    lock_acquire(&patching);
    rescan_and_release();
}

void redirect_try_rescan(void)
{
    if (lock_try(&patching))
        rescan_and_release();
}

void redirect_look_for_unseen(void)
{
    if (unseen_search_is_due() && lock_try(&patching)) {
        unseen_search_small();
        lock_release(&patching);
    }
}

void redirect_before_fork(void)
{
    lock_acquire(&patching);
    hooks_before_fork();
}

void redirect_after_fork(void)
{
    hooks_after_fork();
    lock_release(&patching);
}
