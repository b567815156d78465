/* The libraries whose launches are not recorded, and which have been at work. A library counts once
 * it has looked up the driver's launch function, as a static CUDA runtime does at its first call,
 * and not when it is loaded.
 */
#ifndef CUDADBG_UNSEEN_H
#define CUDADBG_UNSEEN_H

#include "os/libraries.h"

/* Adds those that can be found now. It takes the loader's lock and allocates, so no signal handler
 * may call it. Call it without the GIL. */
void unseen_search(void);

/* A quicker search, for while the program runs: it reads only the small libraries that were given
 * to unseen_note_load. These two must not overlap each other or a fork. */
void unseen_note_load(const Library *library);
void unseen_search_small(void);

/* Counts a launch. True at the first after a library is loaded, and then ever more rarely, until an
 * unseen library has been found. */
bool unseen_search_is_due(void);

/* Adds the library that holds this function, one call of which could not be recorded. */
void unseen_add_owner(const void *function);

/* The path of each one, counting from 0, and then NULL. It takes no lock, and the text lasts. */
const char *unseen_library(int index);

#endif
