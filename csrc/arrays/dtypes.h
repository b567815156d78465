/* Element types, and the exact translation between their values and a rule's keys. */
#ifndef CUDADBG_DTYPES_H
#define CUDADBG_DTYPES_H

#include "kernels/rule.h"
#include "python/errors.h"

/* Bits, so that a check can say which kinds it accepts. No check accepts complex numbers. */
enum { KIND_BOOL = 1, KIND_SIGNED = 2, KIND_UNSIGNED = 4, KIND_FLOAT = 8, KIND_COMPLEX = 16 };

typedef struct {
    const char *name;
    int kind;
    int bytes;
    int dlpack_code;
    int fraction_bits; /* floats only */
} Dtype;

/* NULL if there is none. */
const Dtype *dtype_from_dlpack(int code, int bits);
const Dtype *dtype_from_name(const char *name);

/* `low`, `high` and `substitute` are ints of at most 64 bits, floats, or None. `exempt` is such
 * an int, or None. Returns -1 with an exception set on failure. */
int rule_build(Rule *rule, const Dtype *dtype, PyObject *low, PyObject *high, PyObject *exempt,
               PyObject *substitute);

/* The bool, int or float that a key stands for. */
PyObject *key_to_python(const Dtype *dtype, i64 key);

#endif
