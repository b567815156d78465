/* Searching the objects that Python's collector knows. */
#ifndef CUDADBG_HEAP_H
#define CUDADBG_HEAP_H

#include <Python.h>

extern PyMethodDef heap_methods[];

#endif
