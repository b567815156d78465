#include "builtins.h"

typedef struct {
    PyMethodDef definition;
    PyObject *original, *action;
} Preceded;

/* os._exit, os.execv and os.execve. */
static Preceded preceded[3];
static size_t preceded_count;

static PyObject *call(const Preceded *entry, PyObject *const *args, Py_ssize_t count,
                      PyObject *keywords)
{
    PyObject *result = PyObject_Vectorcall(entry->action, args, (size_t)count, keywords);
    if (!result) /* the program's call goes ahead whatever happens */
        PyErr_WriteUnraisable(entry->action);
    Py_XDECREF(result);
    return PyObject_Vectorcall(entry->original, args, (size_t)count, keywords);
}

/* A built-in is not told which function object was called, so each needs an address of its own. */
#define ENTRANCE(n)                                                                                \
    static PyObject *entrance_##n(PyObject *Py_UNUSED(module), PyObject *const *args,              \
                                  Py_ssize_t count, PyObject *keywords)                            \
    {                                                                                              \
        return call(&preceded[n], args, count, keywords);                                          \
    }
ENTRANCE(0)
ENTRANCE(1)
ENTRANCE(2)

static PyObject *(*const entrances[])(PyObject *, PyObject *const *, Py_ssize_t,
                                      PyObject *) = {entrance_0, entrance_1, entrance_2};

/* precede(function, action): from now on, function(...) first calls action(...). The object itself
 * is changed, so it keeps its identity and its signature, but not its hash. */
static PyObject *precede(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyCFunctionObject *function = NULL;
    PyObject *action = NULL;
    if (!PyArg_ParseTuple(args, "O!O", &PyCFunction_Type, &function, &action))
        return NULL;
    if (preceded_count == sizeof preceded / sizeof *preceded)
        return PyErr_Format(PyExc_RuntimeError, "no more functions can be preceded");
    Preceded *entry = &preceded[preceded_count];
    entry->definition = *function->m_ml;
    entry->definition.ml_meth = (PyCFunction)(void (*)(void))entrances[preceded_count];
    entry->definition.ml_flags = METH_FASTCALL | METH_KEYWORDS;
    /* Python picks a function's calling convention as it makes one, so that is copied from this. */
    PyObject *model = PyCFunction_New(&entry->definition, NULL);
    if (!model)
        return NULL;
    entry->original = PyCFunction_NewEx(function->m_ml, function->m_self, function->m_module);
    if (entry->original) {
        entry->action = Py_NewRef(action);
        function->m_ml = &entry->definition;
        function->vectorcall = ((PyCFunctionObject *)model)->vectorcall;
        preceded_count++;
    }
    Py_DECREF(model);
    return entry->original ? Py_NewRef(Py_None) : NULL;
}

PyMethodDef builtins_methods[] = {
    {"precede", precede, METH_VARARGS, NULL},
    {0},
};
