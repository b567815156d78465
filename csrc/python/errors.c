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

static int raise_with(PyObject *type, PyObject *args)
{
    if (args) {
        PyErr_SetObject(type, args);
        Py_DECREF(args);
    }
    return -1;
}

int raise_driver_error(Status status, int device)
{
    return raise_with(driver_error, Py_BuildValue("(sii)", status.call, status.code, device));
}

int refuse(const char *reason, const char *detail_format, ...)
{
    va_list values;
    va_start(values, detail_format);
    PyObject *detail = PyUnicode_FromFormatV(detail_format, values);
    va_end(values);
    return detail ? raise_with(refusal, Py_BuildValue("(sN)", reason, detail)) : -1;
}
