/* What a kernel's mangled name says of its parameters. Nothing here needs the GIL. */
#ifndef CUDADBG_PARAMETER_TYPES_H
#define CUDADBG_PARAMETER_TYPES_H

#include <stdbool.h>
#include <stdint.h>

enum { TYPED_PARAMETERS = 64 };

typedef struct {
    bool is_untyped; /* the name holds no types, as for extern "C", Triton and Numba */
    int count;       /* or -1 if the name does not tell */
    /* One bit for each of the first parameters. */
    uint64_t pointers;       /* to data */
    uint64_t pointer_arrays; /* std::array<T *, N> */
} ParameterTypes;

ParameterTypes parameter_types_of(const char *name);

#endif
