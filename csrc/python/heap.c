#include "heap.h"

/* instances_of(type) -> list. No other thread runs while the list of all objects exists. That list
 * holds the tuples which they are still building, and Python cannot resize one that is shared. */
static PyObject *instances_of(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyTypeObject *type = NULL;
    if (!PyArg_ParseTuple(args, "O!", &PyType_Type, &type))
        return NULL;
    PyObject *collector = PyImport_ImportModule("gc");
    PyObject *found = collector ? PyList_New(0) : NULL;
    PyObject *all = found ? PyObject_CallMethod(collector, "get_objects", NULL) : NULL;
    Py_ssize_t count = all ? PyList_Size(all) : -1;
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *item = PyList_GET_ITEM(all, i);
        if (PyObject_TypeCheck(item, type) && PyList_Append(found, item) < 0)
            count = -1;
    }
    Py_XDECREF(all);
    Py_XDECREF(collector);
    if (count < 0)
        Py_CLEAR(found);
    return found;
}

PyMethodDef heap_methods[] = {
    {"instances_of", instances_of, METH_VARARGS, NULL},
    {0},
};
