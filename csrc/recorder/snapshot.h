/* An attribution as Python receives it. */
#ifndef CUDADBG_SNAPSHOT_H
#define CUDADBG_SNAPSHOT_H

#include "python/errors.h"

int snapshot_init(PyObject *module);

/* attribute(dead, with_failed_check, noticed_on) -> Attribution. The first two are DeviceSets. */
PyObject *snapshot_attribute(PyObject *module, PyObject *args);

#endif
