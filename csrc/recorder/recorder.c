#include "recorder.h"
#include "graph_calls.h"
#include "launches.h"
#include "nodes.h"
#include "os/system.h"
#include "redirect.h"
#include "snapshot.h"
#include "unseen.h"

static PyObject *listener;

enum { NO_STREAM_YET = -1 };
static atomic_int worst_way = NO_STREAM_YET;

static int tell_listener(void *Py_UNUSED(unused))
{
    if (!listener)
        return 0;
    PyObject *result = PyObject_CallFunction(listener, "i", (int)worst_way);
    if (!result)
        return -1;
    Py_DECREF(result);
    return 0;
}

/* A hook may not take the GIL, so the main thread is asked to make the call. */
static void note_way(MarkWay way)
{
    int before = worst_way;
    if ((int)way > before && atomic_compare_exchange_strong(&worst_way, &before, (int)way) &&
        Py_IsInitialized() && Py_AddPendingCall(tell_listener, NULL) < 0)
        worst_way = before;
}

/* record(on, sync, listener) -> how many functions could not be redirected
 * listener(way) is called after the first launch, and whenever a worse way of marking is needed. */
static PyObject *record(PyObject *Py_UNUSED(module), PyObject *args)
{
    int on = 0;
    int sync = 0;
    PyObject *callable = NULL;
    if (!PyArg_ParseTuple(args, "ppO", &on, &sync, &callable))
        return NULL;
    Py_XSETREF(listener, Py_NewRef(callable));
    int failures = 0;
    Py_BEGIN_ALLOW_THREADS
    HookSet lasting = graph_calls_outlast_watch() ? HOOKS_FOR_GRAPHS : HOOKS_NONE;
    failures = redirect_choose(on ? HOOKS_ALL : lasting);
    launches_configure(on, on && sync);
    Py_END_ALLOW_THREADS
    return PyLong_FromLong(failures);
}

/* call_and_rescan(function, *args, **kwargs), for a function that loads a library. Being C, it adds
 * no frame, and leaves the loader's search path as it is for `function`. */
static PyObject *call_and_rescan(PyObject *Py_UNUSED(module), PyObject *const *args,
                                 Py_ssize_t count, PyObject *keywords)
{
    if (count < 1) {
        PyErr_SetString(PyExc_TypeError, "a function is needed");
        return NULL;
    }
    PyObject *result = PyObject_Vectorcall(args[0], args + 1, (size_t)count - 1, keywords);
    if (result) {
        Py_BEGIN_ALLOW_THREADS
        redirect_rescan();
        Py_END_ALLOW_THREADS
    }
    return result;
}

/* unseen_libraries() -> the paths of those that have been at work, unrecorded. */
static PyObject *unseen_libraries(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    Py_BEGIN_ALLOW_THREADS
    unseen_search();
    Py_END_ALLOW_THREADS
    int count = 0;
    while (unseen_library(count))
        count++;
    PyObject *paths = PyTuple_New(count);
    for (int i = 0; paths && i < count; i++) {
        PyObject *path = PyUnicode_DecodeFSDefault(unseen_library(i));
        if (path)
            PyTuple_SET_ITEM(paths, i, path);
        else
            Py_CLEAR(paths);
    }
    return paths;
}

static PyObject *capture_is_open(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    return PyBool_FromLong(any_capture_is_open());
}

static PyObject *forget_fault(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    resume_recording();
    Py_RETURN_NONE;
}

/* demangle(name) -> the C++ name, or `name` itself if it has none or libstdc++ is missing. */
static PyObject *demangle(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *name = NULL;
    if (!PyArg_ParseTuple(args, "s", &name))
        return NULL;
    char *text = NULL;
    Py_BEGIN_ALLOW_THREADS
    void *library = strncmp(name, "_Z", 2) == 0 ? system_library("libstdc++.so.6", true) : NULL;
    char *(*function)(const char *, char *, size_t *, int *) = NULL;
    if (library)
        function = (__typeof__(function))system_symbol(library, "__cxa_demangle");
    text = function ? function(name, NULL, NULL, NULL) : NULL;
    Py_END_ALLOW_THREADS
    PyObject *result = PyUnicode_FromFormat("%s", text ?: name);
    free(text);
    return result;
}

int recorder_init(PyObject *module)
{
    markers_on_new_way(note_way);
    if (PyModule_AddIntMacro(module, MARK_BY_KERNEL) < 0 ||
        PyModule_AddIntMacro(module, MARK_NOT_AT_ALL) < 0 ||
        PyModule_AddFunctions(module, nodes_methods) < 0)
        return -1;
    return snapshot_init(module);
}

void recorder_before_fork(void)
{
    redirect_before_fork();
    ring_before_fork();
    nodes_before_fork();
}

void recorder_after_fork(bool in_child)
{
    nodes_after_fork();
    ring_after_fork(in_child);
    redirect_after_fork();
    if (!in_child)
        return;
    worst_way = NO_STREAM_YET;
    markers_after_fork();
    backward_after_fork();
    launches_after_fork();
}

PyMethodDef recorder_methods[] = {
    {"attribute", snapshot_attribute, METH_VARARGS, NULL},
    {"call_and_rescan", (PyCFunction)(void (*)(void))call_and_rescan, METH_FASTCALL | METH_KEYWORDS,
     NULL},
    {"call_as_backward", (PyCFunction)(void (*)(void))call_as_backward,
     METH_FASTCALL | METH_KEYWORDS, NULL},
    {"capture_is_open", capture_is_open, METH_NOARGS, NULL},
    {"demangle", demangle, METH_VARARGS, NULL},
    {"forget_fault", forget_fault, METH_NOARGS, NULL},
    {"record", record, METH_VARARGS, NULL},
    {"unseen_libraries", unseen_libraries, METH_NOARGS, NULL},
    {0},
};
