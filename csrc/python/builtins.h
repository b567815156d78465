/* Hearing of each call of a built-in function, under whatever name the program has bound it. */
#ifndef CUDADBG_BUILTINS_H
#define CUDADBG_BUILTINS_H

#include "errors.h"

extern PyMethodDef builtins_methods[];

#endif
