/* The report that a process leaves when a signal ends it, so that Python never sees an error. */
#ifndef CUDADBG_SIGNALS_H
#define CUDADBG_SIGNALS_H

#include "python/errors.h"

/* Needs no GIL. */
void signals_note_gpu_in_use(void);

/* Lets Python show a failure before SIGTERM or SIGABRT ends the process, with no report prepared.
 * It is called only once there is a failure, so a correct program's signals are not touched. Needs
 * no GIL. */
void signals_catch_endings(void);
void signals_release_endings(void);

void signals_after_fork(void);

extern PyMethodDef signals_methods[];

#endif
