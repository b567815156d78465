#include "check.h"
#include "arrays/array.h"
#include "slots.h"

enum { ARG_ARRAY, ARG_NOTE, ARG_DEFER, ARG_COPY, ARG_SUBSTITUTE, ARG_COUNT };
enum { NOTE_KINDS, NOTE_LOW, NOTE_HIGH, NOTE_EXEMPT, NOTE_RULE_FIELDS };

/* The kernel writes `copy` by row-major position, so it must match the array exactly. */
static int read_copy(PyObject *copy, const View *source, u64 *address)
{
    View view;
    int viewed = array_view(copy, &view);
    if (viewed < 0)
        return -1;
    bool fits = viewed && view.dtype == source->dtype && view.device == source->device &&
                view.count == source->count;
    if (fits) {
        Layout layout;
        if (view_to_layout(&view, true, &layout) < 0)
            return -1;
        fits = layout_is_row_major(&layout);
    }
    if (!fits) {
        PyErr_SetString(PyExc_ValueError, "the copy must be contiguous, and like the array");
        return -1;
    }
    *address = view.data;
    return 0;
}

static PyObject *run(Check *check, PyObject *copy, PyObject *substitute)
{
    const View *view = &check->view;
    PyObject *const *note = &PyTuple_GET_ITEM(check->note, 0);
    long kinds = PyLong_AsLong(note[NOTE_KINDS]);
    if (kinds == -1 && PyErr_Occurred())
        return NULL;
    if (!(view->dtype->kind & kinds & ~KIND_COMPLEX)) {
        refuse("kind", "%s", view->dtype->name);
        return NULL;
    }
    if (view->count == 0)
        Py_RETURN_NONE;

    CheckLaunch *launch = &check->launch;
    bool copies = copy != Py_None && view->device != ON_HOST;
    launch->copy = 0;
    check->replaces = copies || substitute != Py_None;
    if (rule_build(&launch->rule, view->dtype, note[NOTE_LOW], note[NOTE_HIGH], note[NOTE_EXEMPT],
                   substitute) < 0 ||
        view_to_layout(view, copies, &launch->layout) < 0 ||
        (copies && read_copy(copy, view, &launch->copy) < 0))
        return NULL;
    return view->device == ON_HOST ? check_on_host(check) : check_on_gpu(check);
}

/* check(array, note, defer=False, copy=None, substitute=None) -> BadValue | None | int |
 * NotImplemented
 *
 * `note` is a tuple that starts (kinds, low, high, exempt); it comes back in the BadValue. A GPU
 * array's safe copy is written to `copy`. NotImplemented asks Python to adapt the array. Failures
 * of deferred checks that have finished by now are added to _core.failed. */
static PyObject *check(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (count <= ARG_NOTE || count > ARG_COUNT || !PyTuple_Check(args[ARG_NOTE]) ||
        PyTuple_GET_SIZE(args[ARG_NOTE]) < NOTE_RULE_FIELDS) {
        PyErr_SetString(PyExc_TypeError, "check needs an array and a note");
        return NULL;
    }
    int defer = count > ARG_DEFER ? PyObject_IsTrue(args[ARG_DEFER]) : 0;
    if (defer < 0)
        return NULL;
    Check request;
    request.array = args[ARG_ARRAY];
    request.note = args[ARG_NOTE];
    request.defer = defer;
    int viewed = array_view(request.array, &request.view);
    if (viewed <= 0)
        return viewed < 0 ? NULL : Py_NewRef(Py_NotImplemented);

    PyObject *bad_value = run(&request, count > ARG_COPY ? args[ARG_COPY] : Py_None,
                              count > ARG_SUBSTITUTE ? args[ARG_SUBSTITUTE] : Py_None);
    if (bad_value && slots_collect() < 0)
        Py_CLEAR(bad_value);
    return bad_value;
}

PyMethodDef check_methods[] = {
    {"check", (PyCFunction)(void (*)(void))check, METH_FASTCALL, NULL},
    {0},
};
