/* The launch functions that a library has looked up, and keeps in its variables.
 * Calls here take the loader's lock, and need no GIL. */
#ifndef CUDADBG_KEPT_FUNCTIONS_H
#define CUDADBG_KEPT_FUNCTIONS_H

#include "os/libraries.h"

/* Gives each such variable what hook_address() says that it should hold. */
void kept_functions_update(const Library *library);

/* Finds where the driver is, or the tool that stands in for it. False if it is not loaded. */
bool kept_functions_locate_driver(Span *driver);

/* Whether the library holds one of the driver's functions that launch a kernel. It is only read. */
bool kept_functions_can_launch(const Library *library, Span driver);

#endif
