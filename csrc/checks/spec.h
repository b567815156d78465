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
    PyObject *facts; /* a guard's OperandFacts, or None */
} CheckSpec;

extern PyTypeObject spec_type;

enum { SPEC_FIELDS = 8 };

/* `fields` are the objects above, in order. */
PyObject *spec_make(int kinds, PyObject *const fields[SPEC_FIELDS]);

#endif
