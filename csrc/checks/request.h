/* One check, on the host or on a GPU. */
#ifndef CUDADBG_REQUEST_H
#define CUDADBG_REQUEST_H

#include "arrays/view.h"
#include "spec.h"

typedef struct {
    PyObject *array;
    CheckSpec *spec;
    bool defer;
    bool replaces;      /* no later kernel will meet the bad values */
    View view;          /* never empty */
    CheckLaunch launch; /* with its rule, layout and copy filled in */
} Check;

/* A check whose verdict comes later: once, or after each replay of a graph. */
enum { QUEUED = 1, CAPTURED };

/* Each gives a BadValue, None if nothing is wrong, QUEUED, CAPTURED, or NULL with an exception. */
PyObject *check_on_host(const Check *check);
PyObject *check_on_gpu(Check *check);

#endif
