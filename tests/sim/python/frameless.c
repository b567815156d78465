/* Lets layer 3 wrap an op without a Python frame of its own being on the stack while the real op
 * runs. A recorder would blame that frame, and autograd's threads must have none. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

/* call(begin, *args, **kwargs). begin(args, kwargs) returns (function, args, kwargs, finish,
 * abandon). The result is finish(function(*args, **kwargs)); if function raises, abandon() runs. */
static PyObject *call(PyObject *module, PyObject *args, PyObject *kwargs)
{
    (void)module;
    PyObject *begin = PyTuple_GetItem(args, 0);
    if (begin == NULL)
        return NULL;
    PyObject *plan = PyObject_CallFunction(begin, "NO", PyTuple_GetSlice(args, 1, PY_SSIZE_T_MAX),
                                           kwargs != NULL ? kwargs : Py_None);
    if (plan == NULL)
        return NULL;
    PyObject *function, *real_args, *real_kwargs, *finish, *abandon;
    PyObject *result = NULL;
    if (PyArg_ParseTuple(plan, "OO!O!OO", &function, &PyTuple_Type, &real_args, &PyDict_Type,
                         &real_kwargs, &finish, &abandon)) {
        PyObject *real_result = PyObject_Call(function, real_args, real_kwargs);
        if (real_result != NULL) {
            result = PyObject_CallFunctionObjArgs(finish, real_result, NULL);
            Py_DECREF(real_result);
        } else {
            PyObject *type, *value, *traceback;
            PyErr_Fetch(&type, &value, &traceback);
            Py_XDECREF(PyObject_CallNoArgs(abandon));
            PyErr_Restore(type, value, traceback);
        }
    }
    Py_DECREF(plan);
    return result;
}

static PyMethodDef methods[] = {
    {"call", (PyCFunction)(void (*)(void))call, METH_VARARGS | METH_KEYWORDS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT,
    .m_name = "cudasim_frameless",
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit_cudasim_frameless(void)
{
    return PyModuleDef_Init(&definition);
}
