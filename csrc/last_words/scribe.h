/* Writing a report from a signal handler. docs/jobs.md has the format. */
#ifndef CUDADBG_SCRIBE_H
#define CUDADBG_SCRIBE_H

#include "examiner.h"

#include <stdbool.h>
#include <time.h>

/* All that Python can word beforehand. */
typedef struct {
    char *path, *draft_path;     /* absolute */
    char *header;                /* a JSON object without its closing brace */
    char *written, *not_written; /* for stderr */
    bool is_rank;                /* of a job with others, where a SIGTERM is worth a report */
} Stationery;

/* One block, for free(); NULL if memory is short. */
Stationery *stationery_new(const char *path, const char *header, const char *written,
                           const char *not_written, bool is_rank);

typedef struct {
    const Stationery *stationery;
    int signal;
    struct timespec time;
    char thread[17];
    GpuVerdict gpu;
} Facts;

/* Async-signal-safe, for one caller at a time. It gives up after a few seconds. */
void scribe_write(const Facts *facts);

#endif
