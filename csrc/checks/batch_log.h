/* The two methods that stand in a DataLoader's iterator. A batch that is in memory is so quick that
 * wrappers in Python would show, so these call _causes/samples/torch_follow.py only now and then.
 */
#ifndef CUDADBG_BATCH_LOG_H
#define CUDADBG_BATCH_LOG_H

#include "arrays/view.h"

int batch_log_init(PyObject *module);

#endif
