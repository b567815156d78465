#include "spec.h"

#include <stddef.h>
#include <structmember.h>

enum { REQUIRED_ARGUMENTS = 4, MOST_ARGUMENTS = 8 };

/* CheckSpec(kinds, low, high, exempt, function=None, wording=None, name=None, traced_stack=None) */
static PyObject *spec_new(PyObject *Py_UNUSED(type), PyObject *const *args, size_t count_and_flag,
                          PyObject *keywords)
{
    Py_ssize_t count = PyVectorcall_NARGS(count_and_flag);
    if (keywords || count < REQUIRED_ARGUMENTS || count > MOST_ARGUMENTS)
        return PyErr_Format(PyExc_TypeError, "CheckSpec takes 4 to 8 positional arguments");
    long kinds = PyLong_AsLong(args[0]);
    CheckSpec *spec = kinds == -1 && PyErr_Occurred() ? NULL : PyObject_New(CheckSpec, &spec_type);
    if (!spec)
        return NULL;
#define ARGUMENT(i) Py_NewRef((i) < count ? args[i] : Py_None)
    spec->kinds = (int)kinds;
    spec->low = ARGUMENT(1);
    spec->high = ARGUMENT(2);
    spec->exempt = ARGUMENT(3);
    spec->function = ARGUMENT(4);
    spec->wording = ARGUMENT(5);
    spec->name = ARGUMENT(6);
    spec->traced_stack = ARGUMENT(7);
    return (PyObject *)spec;
}

/* It takes no part in garbage collection: nothing that a spec holds leads back to it. */
static void spec_dealloc(PyObject *self)
{
    CheckSpec *spec = (CheckSpec *)self;
    Py_DECREF(spec->low);
    Py_DECREF(spec->high);
    Py_DECREF(spec->exempt);
    Py_DECREF(spec->function);
    Py_DECREF(spec->wording);
    Py_DECREF(spec->name);
    Py_DECREF(spec->traced_stack);
    PyObject_Free(self);
}

#define MEMBER(name, type) {#name, type, offsetof(CheckSpec, name), READONLY, NULL}

static PyMemberDef members[] = {
    MEMBER(kinds, T_INT),     MEMBER(low, T_OBJECT),          MEMBER(high, T_OBJECT),
    MEMBER(exempt, T_OBJECT), MEMBER(function, T_OBJECT),     MEMBER(wording, T_OBJECT),
    MEMBER(name, T_OBJECT),   MEMBER(traced_stack, T_OBJECT), {0},
};

PyTypeObject spec_type = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0).tp_name = "cudadbg._core.CheckSpec",
    .tp_basicsize = sizeof(CheckSpec),
    .tp_dealloc = spec_dealloc,
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_members = members,
    .tp_vectorcall = spec_new,
};
