#include "kernel_names.h"

#include <stdlib.h>
#include <string.h>

enum { NAME_SLOTS = 16384, MAX_PROBES = 32 };

typedef struct {
    _Atomic(const void *) kernel;
    _Atomic(const KernelName *) name;
    atomic_uint epoch; /* in which the name was looked up */
    KernelFacts facts;
} Handle;

static Handle handles[NAME_SLOTS];
static _Atomic(KernelName *) texts[NAME_SLOTS];
static atomic_uint epoch = 1;

static unsigned slot_of(uintptr_t key, unsigned probe)
{
    return ((key * 0x9E3779B97F4A7C15ULL >> 40) + probe) % NAME_SLOTS;
}

/* Takes a slot if the kernel has none. NULL if there is no room left. */
static Handle *handle_of(const void *kernel)
{
    for (unsigned probe = 0; probe < MAX_PROBES; probe++) {
        Handle *handle = &handles[slot_of((uintptr_t)kernel, probe)];
        const void *held = handle->kernel;
        if (!held && atomic_compare_exchange_strong(&handle->kernel, &held, kernel))
            return handle;
        if (held == kernel)
            return handle;
    }
    return NULL;
}

static KernelName *new_name(const char *text)
{
    size_t length = strnlen(text, MAX_NAME_BYTES);
    KernelName *name = calloc(1, sizeof *name + length + 1);
    if (name) {
        memcpy(name->text, text, length);
        /* Names that are cut short may be shared by kernels with different parameters. */
        name->types =
            length < MAX_NAME_BYTES ? parameter_types_of(text) : (ParameterTypes){.count = -1};
    }
    return name;
}

static const KernelName *intern(const char *name)
{
    uintptr_t hash = 0;
    for (size_t i = 0; i < MAX_NAME_BYTES && name[i]; i++)
        hash = (hash ^ (unsigned char)name[i]) * 0x100000001B3ULL;
    for (unsigned probe = 0; probe < MAX_PROBES; probe++) {
        _Atomic(KernelName *) *slot = &texts[slot_of(hash, probe)];
        KernelName *held = *slot;
        if (!held) {
            KernelName *copy = new_name(name);
            if (!copy || atomic_compare_exchange_strong(slot, &held, copy))
                return copy;
            free(copy);
        }
        if (strncmp(held->text, name, MAX_NAME_BYTES) == 0)
            return held;
    }
    return NULL;
}

bool kernel_names_find(const void *kernel, const KernelName **name)
{
    const Handle *handle = handle_of(kernel);
    bool is_current = handle && handle->epoch == epoch;
    *name = is_current ? handle->name : NULL;
    return is_current || !handle; /* with no room left, there is no point in looking the name up */
}

const KernelName *kernel_names_add(const void *kernel, const char *name, bool is_library_kernel)
{
    Handle *handle = handle_of(kernel);
    if (!handle)
        return NULL;
    const KernelName *lasting = name && *name ? intern(name) : NULL;
    handle->name = lasting;
    handle->facts.is_library_kernel = is_library_kernel;
    handle->facts.parameter_count = -1;
    handle->epoch = epoch;
    return lasting;
}

KernelFacts *kernel_names_facts(const void *kernel)
{
    Handle *handle = handle_of(kernel);
    return handle ? &handle->facts : NULL;
}

void kernel_names_doubt(void)
{
    epoch++;
}
