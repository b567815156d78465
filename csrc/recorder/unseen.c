#include "unseen.h"
#include "kept_functions.h"
#include "launchers.h"
#include "os/imports.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_UNSEEN = 32 };

static _Atomic(char *) paths[MAX_UNSEEN];

static void add(const char *path)
{
    for (int i = 0; i < MAX_UNSEEN; i++) {
        char *held = paths[i];
        if (!held) {
            char *copy = strdup(path);
            if (!copy || atomic_compare_exchange_strong(&paths[i], &held, copy))
                return;
            free(copy);
        }
        if (strcmp(held, path) == 0)
            return;
    }
}

static bool may_be_unseen(const char *path)
{
    /* The last two are the driver's own parts, and the profiler. */
    return !launcher_looks_up(path) && !library_is_recorded(path) &&
           !path_ends_with(path, "libnvidia-*.so*") && !path_ends_with(path, "libcupti*.so*");
}

static bool is_a_lookup(const Library *library, const char *name, ImportSlot slot)
{
    (void)library;
    (void)slot;
    return strcmp(name, "dlsym") == 0 || strstr(name, "cuGetProcAddress") ||
           strstr(name, "cudaGetDriverEntryPoint");
}

/* A tool that exports a launch function only passes calls on. */
static void examine(const Library *library)
{
    if (imports_visit(library, is_a_lookup) && !library_defines(library, "cuLaunchKernel") &&
        !library_holds(library, (void *)examine) && kept_functions_can_launch(library))
        add(library_path(library));
}

void unseen_search(void)
{
    libraries_visit(may_be_unseen, examine);
}

void unseen_add_owner(const void *function)
{
    static _Atomic(const void *) latest;
    const char *path =
        atomic_exchange(&latest, function) == function ? NULL : library_path_at(function);
    if (path)
        add(path);
}

const char *unseen_library(int index)
{
    return index < MAX_UNSEEN ? paths[index] : NULL;
}
