/* Failures on their way to Python. They carry facts only; the Python layer words them. */
#ifndef CUDADBG_ERRORS_H
#define CUDADBG_ERRORS_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

/* The outcome of code that runs without the GIL: a CUresult, and the call that gave it. */
typedef struct {
    int code;
    const char *call;
} Status;

#define STATUS_OK ((Status){0, NULL})

#define TRY(expression)                                                                            \
    do {                                                                                           \
        Status tried = (expression);                                                               \
        if (tried.code)                                                                            \
            return tried;                                                                          \
    } while (0)

/* For running clean-up after a failure without hiding that failure. */
static inline Status first_failure(Status earlier, Status later)
{
    return earlier.code ? earlier : later;
}

int errors_init(PyObject *module);

/* Raises _core.DriverError, which has `call`, `code` and `device`. Returns -1. */
int raise_driver_error(Status status, int device);

/* Raises _core.Refusal, which has `reason` and `detail`, for input that cannot be read safely.
 * Returns -1. */
int refuse(const char *reason, const char *detail_format, ...);

#endif
