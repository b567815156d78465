/* _core.CheckSpec: what a check asks of an array. One is made for every check, so it is a C type.
 */
#ifndef CUDADBG_SPEC_H
#define CUDADBG_SPEC_H

#include "python/errors.h"

typedef struct {
    PyObject_HEAD
    int kinds;                     /* the KIND_ bits of the dtypes that it accepts */
    PyObject *low, *high, *exempt; /* as rule_build takes them */
    /* Only Python reads these, to word a failure. */
    PyObject *function, *wording, *name, *traced_stack;
} CheckSpec;

extern PyTypeObject spec_type;

#endif
