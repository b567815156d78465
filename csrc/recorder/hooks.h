/* Redirecting the launch functions that libraries import. Call these without the GIL. */
#ifndef CUDADBG_HOOKS_H
#define CUDADBG_HOOKS_H

#include <stdbool.h>

/* Returns how many imports could not be redirected. */
int hooks_enable(bool enable);

/* Takes in the libraries that have been loaded since, if the hooks are enabled. */
void hooks_rescan(void);

bool hooks_init(void);

#endif
