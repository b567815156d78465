/* The functions that loaded libraries import, and the slots through which they call them.
 * Calls here take the loader's lock, need no GIL, and must not overlap one another. */
#ifndef CUDADBG_IMPORTS_H
#define CUDADBG_IMPORTS_H

#include <stdbool.h>

typedef struct Library Library;

typedef struct {
    void **address;
    bool read_only;
} ImportSlot;

/* Returns whether the slot is kept, in which case its library is never unloaded. */
typedef bool (*ImportVisitor)(const Library *library, const char *name, ImportSlot slot);

/* Visits the imports of each library that no earlier scan has visited. */
void imports_scan(ImportVisitor visit);

/* What `name` means to this library, or NULL. Pass its slot, if it has one. */
void *imports_resolve(const Library *library, const char *name, const ImportSlot *slot);

bool imports_write(ImportSlot slot, void *value);

#endif
