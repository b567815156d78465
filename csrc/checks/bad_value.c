#include "bad_value.h"

static PyStructSequence_Field fields[] = {
    {"note", NULL},       {"stack", NULL},    {"thread", NULL},
    {"order", NULL},      {"dtype", NULL},    {"shape", NULL},
    {"device", NULL},     {"position", NULL}, {"bad_count", NULL},
    {"nans", NULL},       {"value", NULL},    {"bad_range", NULL},
    {"good_range", NULL}, {"replaced", NULL}, {0},
};

static PyTypeObject *bad_value_type;

int bad_value_init(PyObject *module)
{
    static PyStructSequence_Desc description = {"cudadbg._core.BadValue", NULL, fields,
                                                sizeof fields / sizeof *fields - 1};
    bad_value_type = PyStructSequence_NewType(&description);
    return bad_value_type ? PyModule_AddType(module, bad_value_type) : -1;
}

int subject_fill(Subject *subject, PyObject *note, const View *view, const Layout *layout)
{
    static u64 checks_made;
    PyObject *shape = sizes_to_python(view->shape, view->rank);
    if (!shape)
        return -1;
    *subject = (Subject){
        .note = Py_NewRef(note),
        .shape = shape,
        .stack = stack_capture(),
        .dtype = view->dtype,
        .device = view->device,
        .repeats = view->count / layout->count,
        .order = ++checks_made,
        .thread = PyThread_get_thread_ident(),
    };
    return 0;
}

void subject_clear(Subject *subject)
{
    stack_release(subject->stack);
    subject->stack = NULL;
    Py_CLEAR(subject->shape);
    Py_CLEAR(subject->note);
}

/* (min, max), or None if no such value was seen. */
static PyObject *range_of(const Dtype *dtype, u64 min_peak, u64 max_peak)
{
    i64 min = min_of_peak(min_peak);
    i64 max = max_of_peak(max_peak);
    if (min > max)
        Py_RETURN_NONE;
    PyObject *low = key_to_python(dtype, min);
    PyObject *high = low ? key_to_python(dtype, max) : NULL;
    PyObject *range = high ? PyTuple_Pack(2, low, high) : NULL;
    Py_XDECREF(low);
    Py_XDECREF(high);
    return range;
}

PyObject *bad_value_new(const Subject *subject, const Tally *tally, i64 first_key)
{
    const Dtype *dtype = subject->dtype;
    const u64 *peaks = tally->peaks;
    PyObject *stack = stack_to_python(subject->stack);
    PyObject *value = stack ? key_to_python(dtype, first_key) : NULL;
    PyObject *bad = value ? range_of(dtype, peaks[PEAK_BAD_MIN], peaks[PEAK_BAD_MAX]) : NULL;
    PyObject *good = bad ? range_of(dtype, peaks[PEAK_GOOD_MIN], peaks[PEAK_GOOD_MAX]) : NULL;
    PyObject *bad_value = NULL;
    if (good)
        bad_value =
            PyObject_CallFunction((PyObject *)bad_value_type, "((OOkKsOiLKKOOOO))", subject->note,
                                  stack, subject->thread, subject->order, dtype->name,
                                  subject->shape, subject->device, min_of_peak(peaks[PEAK_FIRST]),
                                  tally->bad * subject->repeats, tally->nans * subject->repeats,
                                  value, bad, good, subject->replaced ? Py_True : Py_False);
    Py_XDECREF(stack);
    Py_XDECREF(value);
    Py_XDECREF(bad);
    Py_XDECREF(good);
    return bad_value;
}
