/* The copy of an operand that an op runs on while its check is still under way. */
#ifndef CUDADBG_SAFE_COPY_H
#define CUDADBG_SAFE_COPY_H

#include "arrays/view.h"
#include "call.h"

typedef struct {
    PyObject *tensor;   /* row-major, for the check's kernel to fill */
    PyObject *expanded; /* the operand's shape if the copy leaves out its repeats, or else None */
    bool is_permuted;   /* the operand's axes lie in memory in another order */
} SafeCopy;

/* Allocates the copy, and takes the repeats out of `view`. Returns 0 or -1. */
int safe_copy_start(SafeCopy *copy, PyObject *operand, View *view);

/* Gives the filled copy, laid out as the operand is: that decides the result's strides. */
PyObject *safe_copy_finish(const SafeCopy *copy, PyObject *operand);

void safe_copy_clear(SafeCopy *copy);

/* Gives `safe` with the operand's version counter. Autograd, which saves it, then still notices
 * when the program changes the operand in place. */
PyObject *with_version_of(PyObject *operand, PyObject *safe);

#endif
