/* The functions that loaded libraries import, and the slots through which they call them.
 * Calls here take the loader's lock, and need no GIL. */
#ifndef CUDADBG_IMPORTS_H
#define CUDADBG_IMPORTS_H

#include "libraries.h"

typedef struct {
    void **address;
    bool read_only;
} ImportSlot;

typedef bool (*ImportVisitor)(const Library *library, const char *name, ImportSlot slot);

/* Visits each import. Returns whether any visit gave true. */
bool imports_visit(const Library *library, ImportVisitor visit);

/* Visits the slots through which a library calls a function of its own. */
bool imports_visit_own(const Library *library, const char *name, ImportVisitor visit);

/* Visits each library that no earlier scan has visited. If that gives true, it is never unloaded.
 * Scans must not overlap one another. */
void imports_scan(bool (*visit)(const Library *library));

/* What `name` means to this library, or NULL. Pass its slot, if it has one. */
void *imports_resolve(const Library *library, const char *name, const ImportSlot *slot);

bool imports_write(ImportSlot slot, void *value);

#endif
