/* Struct sequences, in which facts go to Python under their names. _core.pyi has their types. */
#ifndef CUDADBG_RECORDS_H
#define CUDADBG_RECORDS_H

#include "errors.h"

/* Among a type's fields, those after this have names but are no part of the tuple. */
#define RECORD_HIDDEN ""

/* Adds the type cudadbg._core.NAME, whose fields are the other arguments. NULL on failure. */
#define RECORD_TYPE(module, name, ...)                                                             \
    record_type(module, "cudadbg._core." name, (const char *const[]){__VA_ARGS__, NULL})

PyTypeObject *record_type(PyObject *module, const char *name, const char *const *field_names);

/* Makes an instance. `format` is Py_BuildValue's, with one item for each field. */
PyObject *record_new(PyTypeObject *type, const char *format, ...);

#endif
