/* The conditions in the table's rows, as _guards/conditions.py encodes them. */
#ifndef CUDADBG_CONDITIONS_H
#define CUDADBG_CONDITIONS_H

#include "call.h"

enum { CONDITION_ALL, CONDITION_ANY, CONDITION_NOT, CONDITION_IS };

/* Raises TypeError unless it is True, False, (ALL or ANY, first, second), (NOT, condition) or
 * (IS, place or NOWHERE, reader or None, choices), with every place below `value_count`. */
int condition_validate(PyObject *condition, Py_ssize_t value_count);

/* Evaluates a validated condition. Returns 1, 0 or -1. */
int condition_holds(PyObject *condition, const Call *call);

#endif
