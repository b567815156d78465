#include "records.h"

enum { MOST_FIELDS = 24 };

PyTypeObject *record_type(PyObject *module, const char *name, const char *const *field_names)
{
    PyStructSequence_Field fields[MOST_FIELDS + 1] = {0};
    int count = 0;
    int in_tuple = MOST_FIELDS;
    for (; count < MOST_FIELDS && *field_names; field_names++) {
        if (**field_names)
            fields[count++].name = *field_names;
        else
            in_tuple = count;
    }
    PyStructSequence_Desc description = {name, NULL, fields, Py_MIN(count, in_tuple)};
    PyTypeObject *type = PyStructSequence_NewType(&description);
    if (type && PyModule_AddType(module, type) < 0)
        Py_CLEAR(type);
    return type;
}

PyObject *record_new(PyTypeObject *type, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    PyObject *values = Py_VaBuildValue(format, arguments);
    va_end(arguments);
    /* The type's own constructor refuses a wrong number of values. */
    PyObject *record = values ? PyObject_CallOneArg((PyObject *)type, values) : NULL;
    Py_XDECREF(values);
    return record;
}
