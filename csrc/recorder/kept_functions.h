/* The launch functions that a library has looked up, and keeps in its variables.
 * Calls here take the loader's lock, and need no GIL. */
#ifndef CUDADBG_KEPT_FUNCTIONS_H
#define CUDADBG_KEPT_FUNCTIONS_H

#include "os/libraries.h"

/* Gives each such variable what hook_address() says that it should hold. */
void kept_functions_update(const Library *library);

/* Whether the library holds one of the driver's functions that launch a kernel. It is only read. */
bool kept_functions_can_launch(const Library *library);

#endif
