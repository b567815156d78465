/* Kernel names, looked up at their first launch: after a fault no CUDA call can be relied on.
 * Names are never freed, and their number is bounded. Nothing here needs the GIL. */
#ifndef CUDADBG_KERNEL_NAMES_H
#define CUDADBG_KERNEL_NAMES_H

#include <stdbool.h>

/* Whether `kernel` is known. If so, `*name` is set; it is NULL for a kernel that has none. */
bool kernel_names_find(const void *kernel, const char **name);

/* Returns a lasting copy of `name`, or NULL. */
const char *kernel_names_add(const void *kernel, const char *name);

/* Makes every kernel unknown again. A handle can be reused once its module has been unloaded. */
void kernel_names_doubt(void);

#endif
