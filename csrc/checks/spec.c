#include "spec.h"

#include <stddef.h>
#include <structmember.h>

enum { REQUIRED_ARGUMENTS = 4 };

PyObject *spec_make(int kinds, PyObject *const fields[SPEC_FIELDS])
{
    CheckSpec *spec = PyObject_New(CheckSpec, &spec_type);
    if (!spec)
        return NULL;
    spec->kinds = kinds;
    spec->low = Py_NewRef(fields[0]);
    spec->high = Py_NewRef(fields[1]);
    spec->exempt = Py_NewRef(fields[2]);
    spec->function = Py_NewRef(fields[3]);
    spec->wording = Py_NewRef(fields[4]);
    spec->name = Py_NewRef(fields[5]);
    spec->traced_stack = Py_NewRef(fields[6]);
    spec->facts = Py_NewRef(fields[7]);
    return (PyObject *)spec;
}

/* CheckSpec(kinds, low, high, exempt, function=None, wording=None, name=None, traced_stack=None,
 * facts=None) */
static PyObject *spec_new(PyObject *Py_UNUSED(type), PyObject *const *args, size_t count_and_flag,
                          PyObject *keywords)
{
    Py_ssize_t count = PyVectorcall_NARGS(count_and_flag);
    if (keywords || count < REQUIRED_ARGUMENTS || count > 1 + SPEC_FIELDS)
        return PyErr_Format(PyExc_TypeError, "CheckSpec takes 4 to 9 positional arguments");
    long kinds = PyLong_AsLong(args[0]);
    if (kinds == -1 && PyErr_Occurred())
        return NULL;
    PyObject *fields[SPEC_FIELDS];
    for (Py_ssize_t i = 0; i < SPEC_FIELDS; i++)
        fields[i] = i + 1 < count ? args[i + 1] : Py_None;
    return spec_make((int)kinds, fields);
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
    Py_DECREF(spec->facts);
    PyObject_Free(self);
}

#define MEMBER(name, type) {#name, type, offsetof(CheckSpec, name), READONLY, NULL}

static PyMemberDef members[] = {
    MEMBER(kinds, T_INT),       MEMBER(low, T_OBJECT),
    MEMBER(high, T_OBJECT),     MEMBER(exempt, T_OBJECT),
    MEMBER(function, T_OBJECT), MEMBER(wording, T_OBJECT),
    MEMBER(name, T_OBJECT),     MEMBER(traced_stack, T_OBJECT),
    MEMBER(facts, T_OBJECT),    {0},
};

PyTypeObject spec_type = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0).tp_name = "cudadbg._core.CheckSpec",
    .tp_basicsize = sizeof(CheckSpec),
    .tp_dealloc = spec_dealloc,
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_members = members,
    .tp_vectorcall = spec_new,
};
