#include "conditions.h"

#define PART(i) PyTuple_GET_ITEM(condition, i)

/* NOLINTBEGIN(misc-no-recursion): a condition is a tree, only as deep as the table writes it. */

int condition_validate(PyObject *condition, Py_ssize_t value_count)
{
    if (PyBool_Check(condition))
        return 0;
    Py_ssize_t size = PyTuple_Check(condition) ? PyTuple_GET_SIZE(condition) : 0;
    long kind = size ? PyLong_AsLong(PART(0)) : -1;
    if (kind == CONDITION_NOT && size == 2)
        return condition_validate(PART(1), value_count);
    if ((kind == CONDITION_ALL || kind == CONDITION_ANY) && size == 3)
        return condition_validate(PART(1), value_count) < 0
                   ? -1
                   : condition_validate(PART(2), value_count);
    if (kind == CONDITION_IS && size == 4 && PyTuple_Check(PART(3))) {
        long place = PyLong_AsLong(PART(1));
        bool has_value = place >= 0 || (place == NOWHERE && PART(2) != Py_None);
        if (has_value && place < value_count && !PyErr_Occurred())
            return 0;
    }
    PyErr_SetString(PyExc_TypeError, "a row has a malformed condition");
    return -1;
}

static int is_among_choices(PyObject *condition, const Call *call)
{
    long place = PyLong_AsLong(PART(1));
    PyObject *reader = PART(2);
    PyObject *value = place == NOWHERE    ? PyObject_CallNoArgs(reader)
                      : reader == Py_None ? Py_NewRef(call->values[place])
                                          : CALL(reader, call->values[place]);
    int result = value ? PySequence_Contains(PART(3), value) : -1;
    Py_XDECREF(value);
    return result;
}

int condition_holds(PyObject *condition, const Call *call)
{
    if (PyBool_Check(condition))
        return condition == Py_True;
    long kind = PyLong_AsLong(PART(0));
    if (kind == CONDITION_IS)
        return is_among_choices(condition, call);
    int first = condition_holds(PART(1), call);
    if (first < 0)
        return -1;
    if (kind == CONDITION_NOT)
        return !first;
    return first == (kind == CONDITION_ANY) ? first : condition_holds(PART(2), call);
}

/* NOLINTEND(misc-no-recursion) */
