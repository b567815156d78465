/* The stream of each cuFFT plan, which cuFFT has no call to ask for. Nothing here needs the GIL. */
#ifndef CUDADBG_PLANS_H
#define CUDADBG_PLANS_H

#include <stdbool.h>

void plans_set_stream(int plan, void *stream);

/* False if the plan was made, and last given a stream, while nothing was hooked. */
bool plans_find_stream(int plan, void **stream);

void plans_forget_all(void);

#endif
