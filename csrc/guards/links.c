#include "links.h"

Links links;

static int read_link(PyObject *source, const char *name, PyObject **link)
{
    PyObject *value = PyObject_GetAttrString(source, name);
    if (!value)
        return -1;
    Py_XSETREF(*link, value);
    return 0;
}

int links_read(PyObject *source)
{
#define LINK_PLACE(name) {#name, &links.name},
    const struct {
        const char *name;
        PyObject **link;
    } places[] = {TORCH_LINKS(LINK_PLACE) PYTHON_LINKS(LINK_PLACE)};
    for (size_t i = 0; i < sizeof places / sizeof *places; i++) {
        if (read_link(source, places[i].name, places[i].link) < 0)
            return -1;
    }
    return 0;
}

int take_truth(PyObject *result)
{
    int truth = result ? PyObject_IsTrue(result) : -1;
    Py_XDECREF(result);
    return truth;
}

int take_integer(PyObject *result, long long *value)
{
    *value = result ? PyLong_AsLongLong(result) : -1;
    Py_XDECREF(result);
    return *value == -1 && PyErr_Occurred() ? -1 : 0;
}

PyObject *take_exception(void)
{
    PyObject *type = NULL;
    PyObject *error = NULL;
    PyObject *traceback = NULL;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback && PyException_SetTraceback(error, traceback) < 0)
        PyErr_Clear();
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return error;
}

int restore_exception(PyObject *error)
{
    PyErr_Restore(Py_NewRef(Py_TYPE(error)), error, PyException_GetTraceback(error));
    return -1;
}
