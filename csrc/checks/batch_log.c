#include "batch_log.h"
#include "arrays/sketch.h"
#include "bad_value.h"

#include <stddef.h>

enum { MOST_UNFILED = 32, LARGE_SKETCH = 128 << 10 };

/* What Python puts in an iterator's __dict__, to have its batches logged here. */
enum { SHORTCUT_INBOX, SHORTCUT_TRAIL, SHORTCUT_SAMPLES, SHORTCUT_COUNT_BATCHES, SHORTCUT_SIZE };
static const char SHORTCUT_ATTRIBUTE[] = "_cudadbg_shortcut", KEYS_ATTRIBUTE[] = "_cudadbg_keys";
static PyObject *shortcut_name, *keys_name, *limits_name;

/* LoaderMethod(original, note, note_end): with a note_end it gives batches, and with None it draws
 * keys. note(iterator, result) returns the result. */
typedef struct {
    PyObject_HEAD
    PyObject *original, *note, *note_end;
    PyObject *dict, *weak_references;
} LoaderMethod;

/* Each of the next two returns 1 if it has done the noting, 0 if Python must, or -1. */
static int note_keys(PyObject *attributes, PyObject *keys)
{
    if (!PyList_CheckExact(keys))
        return 0;
    PyObject *copy = PyList_GetSlice(keys, 0, PY_SSIZE_T_MAX); /* a sampler may use it again */
    int status = copy ? PyDict_SetItem(attributes, keys_name, copy) : -1;
    Py_XDECREF(copy);
    return status < 0 ? -1 : 1;
}

static int note_batch(PyObject *iterator, PyObject *attributes, PyObject *shortcut, PyObject *batch)
{
    PyObject *const *items = &PyTuple_GET_ITEM(shortcut, 0);
    if (PyList_GET_SIZE(items[SHORTCUT_INBOX]) >= MOST_UNFILED)
        return 0;
    PyObject *limits = PyObject_GetAttr(items[SHORTCUT_TRAIL], limits_name);
    if (!limits || limits == Py_None) { /* None: the trail has been forgotten */
        Py_XDECREF(limits);
        return limits ? 0 : -1;
    }
    i64 size = 0;
    PyObject *sketch = sketch_make(batch, limits, &size);
    PyObject *number = sketch ? PyObject_CallOneArg(items[SHORTCUT_COUNT_BATCHES], iterator) : NULL;
    PyObject *keys = number ? PyDict_GetItemWithError(attributes, keys_name) : NULL;
    PyObject *entry = PyErr_Occurred()
                          ? NULL
                          : Py_BuildValue("(OOOOOKk)", items[SHORTCUT_TRAIL], number,
                                          keys ?: Py_None, sketch, items[SHORTCUT_SAMPLES],
                                          subject_latest_order(), PyThread_get_thread_ident());
    int status = entry ? PyList_Append(items[SHORTCUT_INBOX], entry) : -1;
    if (status == 0 && size > LARGE_SKETCH) /* Python then files the inbox at the next batch */
        status = PyDict_SetItem(attributes, shortcut_name, Py_None);
    Py_XDECREF(entry);
    Py_XDECREF(number);
    Py_XDECREF(sketch);
    Py_DECREF(limits);
    return status < 0 ? -1 : 1;
}

static int take_shortcut(const LoaderMethod *method, PyObject *iterator, PyObject *result)
{
    PyObject *attributes = PyObject_GenericGetDict(iterator, NULL);
    if (!attributes)
        return -1;
    PyObject *shortcut = Py_XNewRef(PyDict_GetItemWithError(attributes, shortcut_name));
    int status = PyErr_Occurred() ? -1 : 0;
    if (shortcut && PyTuple_CheckExact(shortcut) && PyTuple_GET_SIZE(shortcut) == SHORTCUT_SIZE &&
        PyList_CheckExact(PyTuple_GET_ITEM(shortcut, SHORTCUT_INBOX)))
        status = method->note_end == Py_None ? note_keys(attributes, result)
                                             : note_batch(iterator, attributes, shortcut, result);
    Py_XDECREF(shortcut);
    Py_DECREF(attributes);
    return status;
}

static PyObject *method_call(PyObject *self, PyObject *args, PyObject *keywords)
{
    const LoaderMethod *method = (LoaderMethod *)self;
    PyObject *result = PyObject_Call(method->original, args, keywords);
    if (PyTuple_GET_SIZE(args) != 1)
        return result;
    PyObject *iterator = PyTuple_GET_ITEM(args, 0);
    if (!result) {
        if (method->note_end != Py_None && PyErr_ExceptionMatches(PyExc_StopIteration)) {
            PyObject *type = NULL;
            PyObject *error = NULL;
            PyObject *traceback = NULL;
            PyErr_Fetch(&type, &error, &traceback);
            result = PyObject_CallOneArg(method->note_end, iterator);
            if (result) {
                PyErr_Restore(type, error, traceback);
            } else {
                Py_XDECREF(type);
                Py_XDECREF(error);
                Py_XDECREF(traceback);
            }
            Py_XDECREF(result);
        }
        return NULL;
    }
    int status = take_shortcut(method, iterator, result);
    if (status < 0 && PyErr_ExceptionMatches(PyExc_Exception)) {
        PyErr_Clear(); /* Python meets the same trouble, and says so */
        status = 0;
    }
    if (status <= 0)
        Py_SETREF(result, status < 0
                              ? NULL
                              : PyObject_CallFunctionObjArgs(method->note, iterator, result, NULL));
    return result;
}

static PyObject *method_bind(PyObject *self, PyObject *instance, PyObject *Py_UNUSED(type))
{
    return instance && instance != Py_None ? PyMethod_New(self, instance) : Py_NewRef(self);
}

static PyObject *method_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    PyObject *given[3] = {0};
    if (!PyArg_ParseTuple(args, "OOO", &given[0], &given[1], &given[2]))
        return NULL;
    LoaderMethod *method = (LoaderMethod *)type->tp_alloc(type, 0);
    if (method) {
        method->original = Py_NewRef(given[0]);
        method->note = Py_NewRef(given[1]);
        method->note_end = Py_NewRef(given[2]);
    }
    return (PyObject *)method;
}

/* It takes no part in garbage collection: what it holds lives as long as its module. */
static void method_dealloc(PyObject *self)
{
    LoaderMethod *method = (LoaderMethod *)self;
    if (method->weak_references)
        PyObject_ClearWeakRefs(self);
    Py_XDECREF(method->dict);
    Py_DECREF(method->original);
    Py_DECREF(method->note);
    Py_DECREF(method->note_end);
    Py_TYPE(self)->tp_free(self);
}

static PyTypeObject method_type = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0).tp_name = "cudadbg._core.LoaderMethod",
    .tp_basicsize = sizeof(LoaderMethod),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_METHOD_DESCRIPTOR,
    .tp_new = method_new,
    .tp_dealloc = method_dealloc,
    .tp_call = method_call,
    .tp_descr_get = method_bind,
    .tp_dictoffset = offsetof(LoaderMethod, dict),
    .tp_weaklistoffset = offsetof(LoaderMethod, weak_references),
    .tp_getset = (PyGetSetDef[]){{"__dict__", PyObject_GenericGetDict, NULL, NULL, NULL}, {0}},
};

int batch_log_init(PyObject *module)
{
    shortcut_name = PyUnicode_InternFromString(SHORTCUT_ATTRIBUTE);
    keys_name = shortcut_name ? PyUnicode_InternFromString(KEYS_ATTRIBUTE) : NULL;
    limits_name = keys_name ? PyUnicode_InternFromString("limits") : NULL;
    if (!limits_name || PyModule_AddStringMacro(module, SHORTCUT_ATTRIBUTE) < 0 ||
        PyModule_AddStringMacro(module, KEYS_ATTRIBUTE) < 0)
        return -1;
    return PyModule_AddType(module, &method_type);
}
