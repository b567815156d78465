/* The report that a process leaves when a signal ends it, so that Python never sees an error. */
#ifndef CUDADBG_LAST_WORDS_H
#define CUDADBG_LAST_WORDS_H

#include "python/errors.h"

void last_words_after_fork(void);

extern PyMethodDef last_words_methods[];

#endif
