/* The libraries that are loaded, and the functions that they export.
 * Calls here take the loader's lock, and need no GIL. */
#ifndef CUDADBG_LIBRARIES_H
#define CUDADBG_LIBRARIES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct Library Library;

typedef struct {
    uintptr_t start, end;
} Span;

static inline bool span_holds(Span span, uintptr_t address)
{
    return address - span.start < span.end - span.start;
}

/* Empty for the program itself. */
const char *library_path(const Library *library);

/* Whether the end of `path` matches a pattern, as for fnmatch, of one or more whole parts. */
bool path_ends_with(const char *path, const char *pattern);

/* Visits each library whose path is wanted. It stays loaded during the visit. */
void libraries_visit(bool (*wants)(const char *path),
                     void (*visit)(const Library *library, void *subject), void *subject);

/* Finds where the libraries are whose path is wanted, or that hold one of `addresses`, which ends
 * with NULL. Returns how many. `wants` may be NULL. */
size_t libraries_locate(bool (*wants)(const char *path), void *const *addresses, Span *spans,
                        size_t most);

bool library_holds(const Library *library, const void *address);

/* The path of the library that holds `address`, or NULL. */
const char *library_path_at(const void *address);

/* Whether the library itself exports `name`. */
bool library_defines(const Library *library, const char *name);

/* The exported name of the function that starts at `address`, or NULL. */
const char *library_name_at(const void *address);

/* What `name` means to the library that holds `address`, which is then never unloaded; or NULL. */
void *library_symbol_beside(const void *address, const char *name);

/* A failed look-up of ours must not show in the program's own dlerror(). */
void libraries_clear_error(void);

#endif
