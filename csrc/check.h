/* One check, on the host or on a GPU. */
#ifndef CUDADBG_CHECK_H
#define CUDADBG_CHECK_H

#include "view.h"

typedef struct {
    PyObject *array;
    PyObject *note;
    bool defer;
    View view;          /* never empty */
    CheckLaunch launch; /* with its rule, layout and copy filled in */
} Check;

/* Each gives a Finding, None if nothing is known to be wrong, or NULL with an exception set. */
PyObject *check_on_host(const Check *check);
PyObject *check_on_device(Check *check);

extern PyMethodDef check_methods[];

#endif
