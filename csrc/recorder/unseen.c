#include "unseen.h"
#include "kept_functions.h"
#include "launchers.h"
#include "os/imports.h"
#include "os/library_data.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_UNSEEN = 32, MAX_SMALL = 256, LONGEST_GAP = 1 << 20 };

/* The variables of a static CUDA runtime take some tens of kilobytes. */
enum { SMALL_BYTES = 256 * 1024 };

static _Atomic(char *) paths[MAX_UNSEEN];
static _Atomic(char *) small_paths[MAX_SMALL];
static atomic_uint launches; /* since the last of those was loaded */

static void add(_Atomic(char *) *list, int size, const char *path)
{
    for (int i = 0; i < size; i++) {
        char *held = list[i];
        if (!held) {
            char *copy = strdup(path);
            if (!copy || atomic_compare_exchange_strong(&list[i], &held, copy))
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
static bool makes_lookups(const Library *library)
{
    return imports_visit(library, is_a_lookup) && !library_defines(library, "cuLaunchKernel") &&
           !library_holds(library, (void *)makes_lookups);
}

static void examine(const Library *library, void *driver)
{
    if (makes_lookups(library) && kept_functions_can_launch(library, *(Span *)driver))
        add(paths, MAX_UNSEEN, library_path(library));
}

static void search(bool (*wants)(const char *path))
{
    Span driver;
    if (kept_functions_locate_driver(&driver))
        libraries_visit(wants, examine, &driver);
}

void unseen_search(void)
{
    search(may_be_unseen);
}

void unseen_note_load(const Library *library)
{
    const char *path = library_path(library);
    if (may_be_unseen(path) && library_data_bytes(library) <= SMALL_BYTES &&
        makes_lookups(library)) {
        add(small_paths, MAX_SMALL, path);
        launches = 0;
    }
}

static bool is_small(const char *path)
{
    for (int i = 0; i < MAX_SMALL && small_paths[i]; i++) {
        if (strcmp(small_paths[i], path) == 0)
            return true;
    }
    return false;
}

void unseen_search_small(void)
{
    search(is_small);
}

bool unseen_search_is_due(void)
{
    /* Threads may lose each other's counts, which only puts a search off. */
    unsigned count = atomic_load_explicit(&launches, memory_order_relaxed) + 1;
    atomic_store_explicit(&launches, count, memory_order_relaxed);
    return ((count & (count - 1)) == 0 || count % LONGEST_GAP == 0) && small_paths[0] && !paths[0];
}

void unseen_add_owner(const void *function)
{
    static _Atomic(const void *) latest;
    const char *path =
        atomic_exchange(&latest, function) == function ? NULL : library_path_at(function);
    if (path)
        add(paths, MAX_UNSEEN, path);
}

const char *unseen_library(int index)
{
    return index < MAX_UNSEEN ? paths[index] : NULL;
}
