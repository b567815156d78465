/* One check, on the host or on a GPU. */
#ifndef CUDADBG_CHECK_H
#define CUDADBG_CHECK_H

#include "arrays/view.h"

typedef struct {
    PyObject *array;
    PyObject *note;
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

extern PyMethodDef check_methods[];

#endif
