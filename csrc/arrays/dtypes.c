#include "dtypes.h"

#include <dlpack/dlpack.h>
#include <float.h>
#include <math.h>
#include <stdbool.h>

_Static_assert(LDBL_MANT_DIG >= 64,
               "bounds are compared as long double, which must hold any int64");

static const Dtype dtypes[] = {
    {"int64", KIND_SIGNED, 8, kDLInt, 0},
    {"int32", KIND_SIGNED, 4, kDLInt, 0},
    {"int16", KIND_SIGNED, 2, kDLInt, 0},
    {"int8", KIND_SIGNED, 1, kDLInt, 0},
    {"float32", KIND_FLOAT, 4, kDLFloat, 23},
    {"float64", KIND_FLOAT, 8, kDLFloat, 52},
    {"float16", KIND_FLOAT, 2, kDLFloat, 10},
    {"bfloat16", KIND_FLOAT, 2, kDLBfloat, 7},
    {"uint8", KIND_UNSIGNED, 1, kDLUInt, 0},
    {"uint16", KIND_UNSIGNED, 2, kDLUInt, 0},
    {"uint32", KIND_UNSIGNED, 4, kDLUInt, 0},
    {"uint64", KIND_UNSIGNED, 8, kDLUInt, 0},
    {"bool", KIND_BOOL, 1, kDLBool, 0},
    {"complex64", KIND_COMPLEX, 8, kDLComplex, 0},
    {"complex128", KIND_COMPLEX, 16, kDLComplex, 0},
    {0},
};

const Dtype *dtype_from_dlpack(int code, int bits)
{
    for (const Dtype *dtype = dtypes; dtype->name; dtype++) {
        if (dtype->dlpack_code == code && dtype->bytes * 8 == bits)
            return dtype;
    }
    return NULL;
}

const Dtype *dtype_from_name(const char *name)
{
    for (const Dtype *dtype = dtypes; dtype->name; dtype++) {
        if (strcmp(dtype->name, name) == 0)
            return dtype;
    }
    return NULL;
}

static i64 largest_key(const Dtype *dtype)
{
    return (i64)(~0ULL >> (65 - 8 * dtype->bytes));
}

static i64 infinity_key(const Dtype *dtype)
{
    return largest_key(dtype) >> dtype->fraction_bits << dtype->fraction_bits;
}

/* An integer's value is its key plus this. */
static u64 integer_offset(const Dtype *dtype)
{
    return dtype->kind == KIND_SIGNED ? 0 : (u64)largest_key(dtype) + 1;
}

static double float_of_key(const Dtype *dtype, i64 key)
{
    i64 magnitude = key < 0 ? ~key : key;
    i64 infinity = infinity_key(dtype);
    if (magnitude > infinity)
        return NAN;
    double value = INFINITY;
    if (magnitude < infinity) {
        i64 one = 1LL << dtype->fraction_bits;
        int bias = (int)(infinity >> dtype->fraction_bits) / 2;
        int exponent = (int)(magnitude >> dtype->fraction_bits);
        i64 digits = exponent ? one + magnitude % one : magnitude;
        value = ldexp((double)digits, (exponent ? exponent : 1) - bias - dtype->fraction_bits);
    }
    return key < 0 ? -value : value;
}

/* The smallest key whose value is at least `bound`. */
static i64 float_key_at_least(const Dtype *dtype, long double bound)
{
    if (bound == 0)
        return -1; /* -0.0 */
    /* Truncate the magnitude to the dtype's precision, then step to the right side of the bound. */
    i64 infinity = infinity_key(dtype);
    int bias = (int)(infinity >> dtype->fraction_bits) / 2;
    double size = fabs((double)bound);
    int exponent = ilogb(size) < 1 - bias ? 1 - bias : ilogb(size);
    i64 magnitude = infinity;
    if (exponent <= bias)
        magnitude = ((i64)(exponent + bias - 1) << dtype->fraction_bits) +
                    (i64)ldexp(size, dtype->fraction_bits - exponent);
    i64 key = bound < 0 ? ~magnitude : magnitude;
    while (key > ~infinity && float_of_key(dtype, key - 1) >= bound)
        key--;
    while (float_of_key(dtype, key) < bound)
        key++;
    return key;
}

static int read_number(PyObject *number, long double if_none, long double *value)
{
    if (number == Py_None) {
        *value = if_none;
        return 0;
    }
    if (PyFloat_Check(number)) {
        *value = PyFloat_AS_DOUBLE(number);
        if (!isnan(*value))
            return 0;
        PyErr_SetString(PyExc_ValueError, "a bound is NaN");
        return -1;
    }
    int overflow = 0;
    *value = (long double)PyLong_AsLongLongAndOverflow(number, &overflow);
    if (overflow)
        *value = (long double)PyLong_AsUnsignedLongLong(number);
    return *value == -1 || overflow ? -(PyErr_Occurred() != NULL) : 0;
}

/* Whether the dtype can hold the whole number `value`. */
static bool integer_key(const Dtype *dtype, long double value, i64 *key)
{
    long double shifted = value - (long double)integer_offset(dtype);
    if (shifted < (long double)~largest_key(dtype) || shifted > (long double)largest_key(dtype))
        return false;
    *key = (i64)shifted;
    return true;
}

/* The bounds are whole numbers, or infinite. */
static void bound_integers(Rule *rule, const Dtype *dtype, long double low, long double high)
{
    long double smallest = (long double)~largest_key(dtype) + (long double)integer_offset(dtype);
    long double largest = (long double)largest_key(dtype) + (long double)integer_offset(dtype);
    if (!integer_key(dtype, low < smallest ? smallest : low, &rule->low) ||
        !integer_key(dtype, high > largest ? largest : high, &rule->high)) {
        rule->low = 1;
        rule->high = 0;
    }
}

int rule_build(Rule *rule, const Dtype *dtype, PyObject *low, PyObject *high, PyObject *exempt,
               PyObject *substitute)
{
    long double from = 0;
    long double to = 0;
    long double exempted = 0;
    long double replacement = 0;
    if (read_number(low, -INFINITY, &from) < 0 || read_number(high, INFINITY, &to) < 0 ||
        read_number(exempt, INFINITY, &exempted) < 0 ||
        read_number(substitute, 0, &replacement) < 0)
        return -1;

    *rule = (Rule){.infinity = infinity_key(dtype)};
    i64 substitute_key = 0;
    if (dtype->kind == KIND_FLOAT) {
        rule->negative_flip = largest_key(dtype);
        rule->low = float_key_at_least(dtype, from);
        rule->high = ~float_key_at_least(dtype, -to); /* ~key is the key of -value */
        substitute_key = replacement == 0 ? 0 : float_key_at_least(dtype, replacement);
    } else {
        rule->flip = dtype->kind == KIND_SIGNED ? 0 : ~largest_key(dtype);
        /* Rounding a long double is slow, and nearly every bound is an int. */
        bound_integers(rule, dtype, PyFloat_Check(low) ? ceill(from) : from,
                       PyFloat_Check(high) ? floorl(to) : to);
        rule->has_exempt = integer_key(dtype, exempted, &rule->exempt);
        /* uint8 cannot hold ignore_index=-100. Zero is valid wherever anything is. */
        if (!integer_key(dtype, replacement, &substitute_key))
            substitute_key = rule->flip;
    }
    rule->substitute = rule_key(rule, substitute_key);
    return 0;
}

PyObject *key_to_python(const Dtype *dtype, i64 key)
{
    if (dtype->kind == KIND_FLOAT)
        return PyFloat_FromDouble(float_of_key(dtype, key));
    if (dtype->kind == KIND_SIGNED)
        return PyLong_FromLongLong(key);
    u64 value = (u64)key + integer_offset(dtype);
    if (dtype->kind == KIND_BOOL && value <= 1)
        return PyBool_FromLong((long)value);
    return PyLong_FromUnsignedLongLong(value);
}
