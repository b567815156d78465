/* An attribution as Python receives it. */
#ifndef CUDADBG_SNAPSHOT_H
#define CUDADBG_SNAPSHOT_H

#include "ring.h"

int snapshot_init(PyObject *module);

/* Makes a RecordedLaunch. `converted` is a dict, in which the launches of one answer share stacks.
 */
PyObject *launch_to_python(const Entry *entry, PyObject *converted);

/* attribute(dead, with_failed_check, noticed_on) -> Attribution. The first two are DeviceSets. */
PyObject *snapshot_attribute(PyObject *module, PyObject *args);

#endif
