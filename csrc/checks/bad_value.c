#include "bad_value.h"
#include "python/records.h"
#include "recorder/nodes.h"

static PyTypeObject *bad_value_type;
static _Atomic u64 checks_made; /* the trace reads it without the GIL */

int bad_value_init(PyObject *module)
{
    bad_value_type = RECORD_TYPE(module, "BadValue", "device", "replaced", "spec", "stack",
                                 "thread", "order", "dtype", "shape", "position", "bad_count",
                                 "nans", "value", "bad_range", "good_range", "graph", "forward");
    return bad_value_type ? 0 : -1;
}

enum { FIELD_DEVICE, FIELD_REPLACED };

int bad_value_exposed_device(PyObject *bad_value)
{
    bool replaced = PyStructSequence_GET_ITEM(bad_value, FIELD_REPLACED) == Py_True;
    return replaced ? ON_HOST
                    : (int)PyLong_AsLong(PyStructSequence_GET_ITEM(bad_value, FIELD_DEVICE));
}

u64 subject_latest_order(void)
{
    return checks_made;
}

int subject_fill(Subject *subject, CheckSpec *spec, const View *view, const Layout *layout)
{
    PyObject *shape = sizes_to_python(view->shape, view->rank);
    if (!shape)
        return -1;
    *subject = (Subject){
        .spec = (CheckSpec *)Py_NewRef(spec),
        .shape = shape,
        .stack = stack_capture(),
        .forward = nodes_running_stack(),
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
    stack_release(subject->forward);
    subject->stack = subject->forward = NULL;
    Py_CLEAR(subject->shape);
    Py_CLEAR(subject->spec);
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
    PyObject *forward = stack ? stack_to_python(subject->forward) : NULL;
    PyObject *value = forward ? key_to_python(dtype, first_key) : NULL;
    PyObject *bad = value ? range_of(dtype, peaks[PEAK_BAD_MIN], peaks[PEAK_BAD_MAX]) : NULL;
    PyObject *good = bad ? range_of(dtype, peaks[PEAK_GOOD_MIN], peaks[PEAK_GOOD_MAX]) : NULL;
    PyObject *bad_value = NULL;
    if (good)
        bad_value = record_new(bad_value_type, "iOOOkKsOLKKOOOOO", subject->device,
                               subject->replaced ? Py_True : Py_False, subject->spec, stack,
                               subject->thread, subject->order, dtype->name, subject->shape,
                               min_of_peak(peaks[PEAK_FIRST]), tally->bad * subject->repeats,
                               tally->nans * subject->repeats, value, bad, good,
                               subject->graph ?: Py_None, forward);
    Py_XDECREF(stack);
    Py_XDECREF(forward);
    Py_XDECREF(value);
    Py_XDECREF(bad);
    Py_XDECREF(good);
    return bad_value;
}
