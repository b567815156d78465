#include "kernel_names.h"

#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { NAME_SLOTS = 16384, MAX_PROBES = 32, MAX_NAME_BYTES = 2048 };

typedef struct {
    const void *kernel;
    char text[]; /* empty if it has no name */
} Name;

static _Atomic(Name *) names[NAME_SLOTS];

static _Atomic(Name *) *slot_of(const void *kernel, unsigned probe)
{
    return &names[(((uintptr_t)kernel * 0x9E3779B97F4A7C15ULL >> 40) + probe) % NAME_SLOTS];
}

bool kernel_names_find(const void *kernel, const char **name)
{
    *name = NULL;
    for (unsigned probe = 0; probe < MAX_PROBES; probe++) {
        const Name *entry = atomic_load_explicit(slot_of(kernel, probe), memory_order_acquire);
        if (!entry)
            return false;
        if (entry->kernel == kernel) {
            *name = *entry->text ? entry->text : NULL;
            break;
        }
    }
    return true; /* with no room left, there is no point in looking the name up */
}

const char *kernel_names_add(const void *kernel, const char *name)
{
    size_t length = name ? strnlen(name, MAX_NAME_BYTES) : 0;
    Name *entry = calloc(1, sizeof *entry + length + 1);
    if (!entry)
        return NULL;
    entry->kernel = kernel;
    if (length)
        memcpy(entry->text, name, length);
    for (unsigned probe = 0; probe < MAX_PROBES; probe++) {
        Name *empty = NULL;
        if (atomic_compare_exchange_strong(slot_of(kernel, probe), &empty, entry))
            return length ? entry->text : NULL;
    }
    free(entry);
    return NULL;
}
