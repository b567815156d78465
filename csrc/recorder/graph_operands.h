/* The addresses that a graph's launches hold, as Python receives them. */
#ifndef CUDADBG_GRAPH_OPERANDS_H
#define CUDADBG_GRAPH_OPERANDS_H

#include "python/errors.h"

int graph_operands_init(PyObject *module);

#endif
