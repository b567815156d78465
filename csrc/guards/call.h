/* One call of a guarded op, and what its rules demand of the operands. */
#ifndef CUDADBG_CALL_H
#define CUDADBG_CALL_H

#include "links.h"

#include <stdbool.h>

/* PyTorch indexes at most 64 dimensions. */
enum { MOST_VALUES = 31, MOST_RANGES = 4, MOST_DEMANDS = 64, NOWHERE = -1 };

/* Where a range's upper bound comes from. _guards/rows.py describes each. */
enum { BOUND_BETWEEN, BOUND_SIZE, BOUND_SLICES, BOUND_SPARSE, BOUND_PRODUCT, BOUND_SUBSCRIPTS };

/* A row of the table. Each int after `bound` is a place in a Call's `values`. The objects are
 * borrowed from the kernel's description. */
typedef struct {
    PyObject *subject; /* goes back to Python with a failure */
    int kinds, bound;
    int operand, source, dim, low, high, exempt, substitute;
    PyObject *wraps, *skips, *waits; /* conditions */
    PyObject *passed_as;
} Range;

/* _core.GuardKernel, which is registered for one overload and one dispatch key. */
typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *original; /* the kernel beneath; Python replaces it as other overrides come and go */
    PyObject *description; /* owns all that follows */
    PyObject *override;    /* its owner in Python */
    PyObject *op, *names;
    PyObject *keys;            /* the dispatch keys, for when the dispatcher does not pass them */
    PyObject *defaults;        /* one for each name, and then the constants that the rows use */
    PyObject *derive;          /* a rule in Python, or None */
    unsigned tensors, written; /* a bit for each argument that must be a tensor, or is written */
    int is_at_autograd, substitutes_at_autograd, reads_host;
    int range_count;
    Range ranges[MOST_RANGES];
} GuardKernel;

/* Each of `values` must be in low..high, or equal `exempt`. It owns its references. */
typedef struct {
    PyObject *subject, *values, *low, *high, *exempt;
    /* For a check that does not wait: a number for each bad value, or a function that makes the
     * whole argument. With None, the op gets the values as they are. */
    PyObject *substitute;
    PyObject *sizes, *passed; /* for the message */
    int kinds, dim;
    int operand, item, source; /* places in the call; `item` is one in a list, or NOWHERE */
} Demand;

typedef struct {
    GuardKernel *kernel;
    PyObject *keys;
    /* The arguments in the schema's order, and then the constants. All are borrowed. */
    PyObject *values[MOST_VALUES];
    PyObject *replacements[MOST_VALUES]; /* owned; NULL where the op gets the caller's own */
    bool writes_fresh_tensor;            /* which nobody else can see */
    bool is_saved_above;                 /* autograd has already met the caller's operands */
    bool must_drain;                     /* the op's stream must be empty before anything is read */
    int demand_count;
    Demand demands[MOST_DEMANDS];
} Call;

#endif
