/* What the recorder may do to each library, by its path. */
#ifndef CUDADBG_LAUNCHERS_H
#define CUDADBG_LAUNCHERS_H

#include <stdbool.h>

/* It finds launch functions at run time, and its look-ups are redirected. */
bool launcher_looks_up(const char *path);

/* It keeps such functions in variables that may be rewritten. */
bool launcher_keeps_functions(const char *path);

/* It is one of NVIDIA's closed libraries, which are never changed. */
bool library_is_closed(const char *path);

/* It exports functions that are recorded, so its work is seen from outside. */
bool library_is_recorded(const char *path);

#endif
