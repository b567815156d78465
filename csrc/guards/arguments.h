/* Taking an op's arguments from the dispatcher, and passing them on to the kernel beneath. */
#ifndef CUDADBG_ARGUMENTS_H
#define CUDADBG_ARGUMENTS_H

#include "call.h"

/* The dispatch keys and then the op's arguments, as vectorcall passes them. */
typedef struct {
    PyObject *const *items;
    size_t positional;
    PyObject *keywords;
} Arguments;

typedef PyObject *(*Runner)(GuardKernel *kernel, Arguments given);

/* Calls `run` with what the kernel beneath needs: the keys, and a tensor wherever one belongs. */
PyObject *arguments_complete(GuardKernel *kernel, Arguments given, Runner run);

/* Fills in the call's values, and for each one that was given, its place among the arguments. */
int arguments_bind(Call *call, Arguments given, int *places);

/* If the kernel beneath is an override that has since been removed, Python finds the next. */
PyObject *call_beneath(const GuardKernel *kernel, Arguments given);
PyObject *call_beneath_with_replacements(const Call *call, Arguments given, const int *places);

#endif
