/* Which GPU and which launch a fault came from, and how sure that is. Python's reports and the
 * signal handler's both come from here, so this takes no lock, allocates nothing and makes no
 * driver call. */
#ifndef CUDADBG_ATTRIBUTION_H
#define CUDADBG_ATTRIBUTION_H

#include "graph_window.h"

typedef enum { CERTAINTY_UNKNOWN, CERTAINTY_WINDOW, CERTAINTY_LIKELY, CERTAINTY_EXACT } Certainty;

typedef struct {
    Certainty certainty;
    EntryList suspects;
    /* Newest first. With no suspects, these are the last launches known to have finished. */
    EntryList earlier;
    EntryList elsewhere;        /* the last to finish on other streams */
    const Entry *first_refused; /* the first call that met the fault, or NULL */
    bool unmarked;              /* a stream with unfinished work has no progress markers */
    bool overwritten;           /* an unfinished launch has left the ring */
} Evidence;

/* About 2 MiB, which is too much for a stack. */
typedef struct {
    /* The caller fills these in. */
    Log log;
    DeviceSet dead;              /* not empty; one fault ends every GPU of the process */
    DeviceSet with_failed_check; /* where a bad value is known to have been let through */
    int default_device;          /* chosen if nothing tells the dead ones apart */
    bool launches_block;

    /* The answer, which points into `log`. */
    int device;
    DeviceSet other_devices; /* that it may have come from instead */
    Evidence evidence;
    GraphWindow graph_window; /* this points into the graphs' records */
    bool has_unseen_library;

    /* Working space. */
    Evidence trial;
    EntryList stream;
} Attribution;

/* Whether CUDA_LAUNCH_BLOCKING is on, so that the launch that faults returns the error itself. */
bool launches_block(void);

/* Call unseen_search first. Outside a signal handler, call it with the graphs locked. */
void attribute_fault(Attribution *attribution);

/* As DeviceFault.certainty and report files spell it. */
const char *certainty_name(Certainty certainty);

#endif
