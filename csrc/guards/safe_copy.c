#include "safe_copy.h"

int safe_copy_start(SafeCopy *copy, PyObject *operand, View *view)
{
    bool is_contiguous = true, is_expanded = false;
    i64 gapless = view->dtype->bytes, previous = 0;
    *copy = (SafeCopy){0};
    for (int i = view->rank - 1; i >= 0; i--) {
        i64 stride = view->strides[i];
        if (view->shape[i] == 1)
            continue;
        is_contiguous &= stride == gapless;
        gapless *= view->shape[i];
        if (!stride) {
            is_expanded = true;
            view->shape[i] = 1;
        } else {
            copy->is_permuted |= stride < previous;
            previous = stride;
        }
    }
    copy->expanded = is_expanded ? CALL(links.size, operand) : Py_NewRef(Py_None);
    if (!copy->expanded || (is_expanded && view_measure(view) < 0))
        return -1;
    if (is_contiguous) {
        copy->tensor = CALL(links.empty_like, operand);
    } else {
        PyObject *sizes = sizes_to_python(view->shape, view->rank);
        copy->tensor = sizes ? CALL(links.new_empty, operand, sizes) : NULL;
        Py_XDECREF(sizes);
    }
    return copy->tensor ? 0 : -1;
}

static PyObject *in_order_of(PyObject *operand, PyObject *row_major)
{
    PyObject *sizes = CALL(links.size, row_major);
    PyObject *strides = sizes ? CALL(links.stride, operand) : NULL;
    PyObject *compact = strides ? CALL(links.as_strided, operand, sizes, strides) : NULL;
    PyObject *blank = compact ? CALL(links.empty_like, compact) : NULL;
    PyObject *ordered = blank ? CALL(links.copy, blank, row_major) : NULL;
    Py_XDECREF(sizes);
    Py_XDECREF(strides);
    Py_XDECREF(compact);
    Py_XDECREF(blank);
    return ordered;
}

PyObject *safe_copy_finish(const SafeCopy *copy, PyObject *operand)
{
    PyObject *safe =
        copy->is_permuted ? in_order_of(operand, copy->tensor) : Py_NewRef(copy->tensor);
    if (safe && copy->expanded != Py_None)
        Py_SETREF(safe, CALL(links.expand, safe, copy->expanded));
    return safe;
}

void safe_copy_clear(SafeCopy *copy)
{
    Py_CLEAR(copy->tensor);
    Py_CLEAR(copy->expanded);
}

PyObject *with_version_of(PyObject *operand, PyObject *safe)
{
    PyObject *alias = CALL(links.detach, operand);
    PyObject *done = alias ? CALL(links.set_data, alias, safe) : NULL;
    if (!done)
        Py_CLEAR(alias);
    Py_XDECREF(done);
    return alias;
}
