/* The host's fast pass: is anything in a run of elements bad? */
#ifndef CUDADBG_SIMD_H
#define CUDADBG_SIMD_H

#include "arrays/dtypes.h"

#include <stdbool.h>

/* `data` need not be aligned. Needs no GIL. */
typedef bool (*Scanner)(const char *data, size_t count, const Rule *rule);

/* One element's bits, sign-extended, from any address. */
static inline i64 load_element(const char *address, int bytes)
{
    int8_t byte = 0;
    int16_t half = 0;
    int32_t word = 0;
    int64_t whole = 0;
    switch (bytes) {
    case 1:
        return memcpy(&byte, address, 1), byte;
    case 2:
        return memcpy(&half, address, 2), half;
    case 4:
        return memcpy(&word, address, 4), word;
    default:
        return memcpy(&whole, address, 8), whole;
    }
}

/* Picks the widest instruction set that this processor has. */
void simd_init(void);

/* For rules that allow at least one key in their range. */
Scanner simd_scanner(const Dtype *dtype);

extern PyMethodDef simd_methods[];

#endif
