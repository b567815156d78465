/* One check, on the host or on a GPU. */
#ifndef CUDADBG_REQUEST_H
#define CUDADBG_REQUEST_H

#include "arrays/view.h"
#include "spec.h"

typedef struct {
    PyObject *array;
    CheckSpec *spec;
    bool defer;
    View view;          /* only check_run accepts an empty one */
    bool replaces;      /* no later kernel will meet the bad values */
    CheckLaunch launch; /* with its rule, layout and copy filled in */
} Check;

/* A check whose verdict comes later: once, or after each replay of a graph. */
enum { QUEUED = 1, CAPTURED };

/* Each gives a BadValue, None if nothing is wrong, QUEUED, CAPTURED, or NULL with an exception. */
PyObject *check_on_host(const Check *check);
PyObject *check_on_gpu(Check *check);

/* The same for either, given all of a Check up to its view. It also collects finished verdicts.
 * A GPU array's safe copy is written to `copy`, unless that is NULL. */
PyObject *check_run(Check *check, const View *copy, PyObject *substitute);

#endif
