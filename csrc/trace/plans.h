/* Which arguments each of ATen's ops reads and writes. Python takes that from their schemas. */
#ifndef CUDADBG_TRACE_PLANS_H
#define CUDADBG_TRACE_PLANS_H

#include "kernels/rule.h"
#include "python/errors.h"

#include <stdbool.h>

typedef struct {
    u64 reads, writes;  /* one bit for each argument */
    bool is_view;       /* it makes no values, though an op that it calls may */
    bool makes_tensors; /* it returns one that is not an argument, perhaps on another device */
} Plan;

/* plan_traced_op(name, overload, *the fields of a Plan). Call it only before the trace starts. */
PyObject *plans_add(PyObject *module, PyObject *args);

/* NULL if there is none. It needs no GIL. */
const Plan *plan_of(const char *name, const char *overload);

#endif
