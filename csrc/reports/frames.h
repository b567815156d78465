/* A Python stack, read with no GIL, lock or allocation, perhaps from under a running thread. That
 * can crash, so only the writer does it. */
#ifndef CUDADBG_FRAMES_H
#define CUDADBG_FRAMES_H

#include "json.h"

/* Puts array items, outermost first: the main thread's frames, or, if `prefer_own`, those of the
 * thread that got the signal when it has any. */
void frames_put(Json *out, bool prefer_own);

#endif
