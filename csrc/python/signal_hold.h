/* Holding Python's signal handlers back while Python code of ours runs inside someone else's C
 * call. A handler must not run there: it would see that call's state, and its exception would be
 * taken for ours. */
#ifndef CUDADBG_SIGNAL_HOLD_H
#define CUDADBG_SIGNAL_HOLD_H

#include "errors.h"

/* Calls `function`, with the handlers held back until the program's own code runs again. */
PyObject *call_holding_signals(PyObject *function, PyObject *const *args, size_t count);

/* Runs the handlers of the signals that have arrived, even inside such a call. Returns 0 or -1. */
int run_signal_handlers(void);

#endif
