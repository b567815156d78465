/* Kernel names, looked up at their first launch: after a fault no CUDA call can be relied on.
 * Names are never freed, and their number is bounded. Nothing here needs the GIL. */
#ifndef CUDADBG_KERNEL_NAMES_H
#define CUDADBG_KERNEL_NAMES_H

#include "parameter_types.h"

#include <stdatomic.h>

enum { MAX_NAME_BYTES = 2048 };

typedef struct {
    ParameterTypes types;
    char text[];
} KernelName;

/* What two kernels of one name may differ in. */
typedef struct {
    atomic_bool is_library_kernel; /* a CUkernel, and not a CUfunction */
    atomic_int parameter_count;    /* -1 until the driver has been asked */
} KernelFacts;

/* Whether `kernel` is known. If so, `*name` is set; it is NULL for a kernel that has none. */
bool kernel_names_find(const void *kernel, const KernelName **name);

/* Returns a lasting copy of `name`, or NULL. */
const KernelName *kernel_names_add(const void *kernel, const char *name, bool is_library_kernel);

/* For a kernel that has been added. NULL if there was no room for it. */
KernelFacts *kernel_names_facts(const void *kernel);

/* Makes every kernel unknown again. A handle can be reused once its module has been unloaded. */
void kernel_names_doubt(void);

#endif
