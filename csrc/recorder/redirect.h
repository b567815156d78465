/* Redirecting the launch functions that libraries import. Call these without the GIL. */
#ifndef CUDADBG_REDIRECT_H
#define CUDADBG_REDIRECT_H

#include <stdbool.h>

/* Returns how many imports could not be redirected. */
int redirect_enable(bool enable);

/* Takes in the libraries that have been loaded since, if the hooks are enabled. */
void redirect_rescan(void);

/* These keep scans out of a fork: the child would inherit the loader's lock, held. */
void redirect_before_fork(void);
void redirect_after_fork(void);

#endif
