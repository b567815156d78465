#include "errors.h"

static PyObject *driver_error;
static PyObject *refusal;

int errors_init(PyObject *module)
{
    driver_error = PyErr_NewException("cudadbg._core.DriverError", NULL, NULL);
    if (!driver_error || PyModule_AddObjectRef(module, "DriverError", driver_error) < 0)
        return -1;
    refusal = PyErr_NewException("cudadbg._core.Refusal", NULL, NULL);
    return refusal ? PyModule_AddObjectRef(module, "Refusal", refusal) : -1;
}

/* Raises `type` with the items of `facts` as its attributes. It takes over that reference. */
static int raise_with(PyObject *type, PyObject *facts)
{
    PyObject *error = facts ? PyObject_CallOneArg(type, facts) : NULL;
    if (error && PyObject_GenericSetDict(error, facts, NULL) == 0)
        PyErr_SetObject(type, error);
    Py_XDECREF(error);
    Py_XDECREF(facts);
    return -1;
}

int raise_driver_error(Status status, int device)
{
    return raise_with(driver_error, Py_BuildValue("{sssisi}", "call", status.call, "code",
                                                  status.code, "device", device));
}

int refuse(const char *reason, const char *detail_format, ...)
{
    va_list values;
    va_start(values, detail_format);
    PyObject *detail = PyUnicode_FromFormatV(detail_format, values);
    va_end(values);
    return detail ? raise_with(refusal, Py_BuildValue("{sssN}", "reason", reason, "detail", detail))
                  : -1;
}
