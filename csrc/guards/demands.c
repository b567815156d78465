#include "demands.h"
#include "conditions.h"
#include "python/signal_hold.h"
#include "tensors.h"

int range_read(PyObject *row, Py_ssize_t value_count, Range *range)
{
    if (!PyArg_Parse(row, "(OiiiiiiiiiOOOO)", &range->subject, &range->kinds, &range->bound,
                     &range->operand, &range->source, &range->dim, &range->low, &range->high,
                     &range->exempt, &range->substitute, &range->wraps, &range->skips,
                     &range->waits, &range->passed_as))
        return -1;
    const int places[] = {range->operand, range->source, range->dim,       range->low,
                          range->high,    range->exempt, range->substitute};
    for (size_t i = 0; i < sizeof places / sizeof *places; i++) {
        if (places[i] < 0 || places[i] >= value_count) {
            PyErr_SetString(PyExc_TypeError, "a row names a value that the op does not have");
            return -1;
        }
    }
    return condition_validate(range->wraps, value_count) < 0 ||
                   condition_validate(range->skips, value_count) < 0
               ? -1
               : condition_validate(range->waits, value_count);
}

static int malformed(const char *what)
{
    PyErr_SetString(PyExc_IndexError, what);
    return -1;
}

/* Adds a copy of `demand`, whose references are borrowed. */
static int add(Call *call, const Demand *demand)
{
    if (call->demand_count == MOST_DEMANDS)
        return malformed("too many operands");
    call->demands[call->demand_count++] = *demand;
    PyObject *held[] = {demand->subject, demand->values,     demand->low,   demand->high,
                        demand->exempt,  demand->substitute, demand->sizes, demand->passed};
    for (size_t i = 0; i < sizeof held / sizeof(PyObject *); i++)
        Py_INCREF(held[i]);
    return 0;
}

void demands_clear(Call *call)
{
    while (call->demand_count) {
        const Demand *demand = &call->demands[--call->demand_count];
        PyObject *held[] = {demand->subject, demand->values,     demand->low,   demand->high,
                            demand->exempt,  demand->substitute, demand->sizes, demand->passed};
        for (size_t i = 0; i < sizeof held / sizeof(PyObject *); i++)
            Py_DECREF(held[i]);
    }
}

/* The row's substitute if that is itself valid, as a padding_idx may not be. Otherwise 0. */
static PyObject *valid_substitute(const Demand *demand, long long size)
{
    PyObject *wanted = demand->substitute;
    if (!size)
        Py_RETURN_NONE; /* nothing is valid */
    if (wanted == Py_None || wanted == demand->exempt)
        return Py_NewRef(wanted);
    long long value = 0;
    if (take_integer(Py_NewRef(wanted), &value) < 0)
        return NULL;
    return PyLong_FromLongLong(value >= 0 && value < size ? value : 0);
}

/* Adds the demand that each value is an index into `size` things. */
static int add_indices(Call *call, Demand demand, long long size, bool wraps)
{
    demand.low = PyLong_FromLongLong(wraps ? -size : 0);
    demand.high = demand.low ? PyLong_FromLongLong(size - 1) : NULL;
    demand.substitute = demand.high ? valid_substitute(&demand, size) : NULL;
    int result = demand.substitute ? add(call, &demand) : -1;
    Py_XDECREF(demand.low);
    Py_XDECREF(demand.high);
    Py_XDECREF(demand.substitute);
    return result;
}

static int size_at(PyObject *sizes, Py_ssize_t dim, long long *size)
{
    if (dim < 0 || dim >= PyTuple_GET_SIZE(sizes))
        return malformed("no such dimension");
    return take_integer(Py_NewRef(PyTuple_GET_ITEM(sizes, dim)), size);
}

/* Multiplies the sizes from `first` on, all but the one at `left_out`. */
static int product_of(PyObject *sizes, Py_ssize_t first, Py_ssize_t left_out, long long *product)
{
    *product = 1;
    for (Py_ssize_t dim = first; dim < PyTuple_GET_SIZE(sizes); dim++) {
        long long size = 1;
        if (dim != left_out && size_at(sizes, dim, &size) < 0)
            return -1;
        if (__builtin_mul_overflow(*product, size, product))
            return malformed("too many elements");
    }
    return 0;
}

static int add_along_dimension(Call *call, const Range *range, Demand demand, bool wraps)
{
    /* PyTorch treats a tensor with no dimensions as having one, of size 1. */
    Py_ssize_t rank = PyTuple_GET_SIZE(demand.sizes);
    long long size = 1;
    demand.dim += demand.dim < 0 ? (int)Py_MAX(rank, 1) : 0;
    if ((rank || demand.dim) && size_at(demand.sizes, demand.dim, &size) < 0)
        return -1;
    long long other = 1;
    if (range->bound == BOUND_SLICES && product_of(demand.sizes, 0, demand.dim, &other) < 0)
        return -1;
    if (!other)
        return 0; /* there is nothing to move, and so no kernel */
    if (range->bound == BOUND_SPARSE) {
        if (take_integer(CALL(links.sparse_dim, call->values[range->source]), &other) < 0)
            return -1;
        wraps = demand.dim < other;
    }
    return add_indices(call, demand, size, wraps);
}

static int add_within_product(Call *call, Demand demand, bool wraps)
{
    long long size = 0;
    demand.dim += demand.dim < 0 ? (int)PyTuple_GET_SIZE(demand.sizes) : 0;
    if (product_of(demand.sizes, demand.dim, NOWHERE, &size) < 0)
        return -1;
    return size > 0 ? add_indices(call, demand, size, wraps) : 0; /* or it is a host error */
}

/* Whether each of the masks, which are the set bits' items, has a True. Returns 1, 0 or -1. */
static int masks_select_something(Call *call, PyObject *indices, u64 masks)
{
    int result = call_drain_stream(call) < 0 ? -1 : 1;
    for (int item = 0; result == 1 && item < MOST_DEMANDS; item++) {
        if (masks >> item & 1)
            result = take_truth(CALL(links.any, PyList_GET_ITEM(indices, item)));
    }
    return result;
}

/* Adds a demand for each integer tensor in x[a, b, ...]. */
static int add_subscripts(Call *call, Demand demand, bool wraps)
{
    PyObject *indices = demand.values;
    if (!PyList_Check(indices) || PyList_GET_SIZE(indices) > MOST_DEMANDS)
        return malformed("not a list of indices");
    u64 masks = 0;
    bool is_read = true, fits_no_elements = true;
    demand.dim = 0;
    for (demand.item = 0; demand.item < PyList_GET_SIZE(indices); demand.item++) {
        View view;
        long long size = 0;
        demand.values = PyList_GET_ITEM(indices, demand.item);
        if (demand.values == Py_None) {
            demand.dim++;
            continue;
        }
        if (tensor_view(demand.values, false, &view) < 0)
            return -1;
        if (view.dtype->bytes == 1 && view.dtype->kind != KIND_SIGNED) {
            masks |= 1ULL << demand.item;
            demand.dim += view.rank;
            continue;
        }
        if (size_at(demand.sizes, demand.dim, &size) < 0 ||
            add_indices(call, demand, size, wraps) < 0)
            return -1;
        demand.dim++;
        is_read &= view.count > 0; /* the indices broadcast together */
        fits_no_elements &= !view.rank || view.shape[view.rank - 1] == 1;
    }
    /* The op waits to count a mask, and a kernel in Python makes it do so holding the GIL. */
    call->must_drain |= masks != 0;
    /* A mask with no True is an empty index too. */
    int is_needed = is_read && call->demand_count && masks && fits_no_elements
                        ? masks_select_something(call, indices, masks)
                        : is_read;
    if (!is_needed)
        demands_clear(call);
    return is_needed < 0 ? -1 : 0;
}

static int add_bounded(Call *call, const Range *range, Demand demand)
{
    PyObject *source = call->values[range->source];
    long long dim = 0;
    int wraps = condition_holds(range->wraps, call);
    if (wraps < 0 || take_integer(Py_NewRef(call->values[range->dim]), &dim) < 0)
        return -1;
    demand.dim = (int)Py_MAX(Py_MIN(dim, VIEW_MAX_RANK), -2LL * VIEW_MAX_RANK);
    demand.sizes = PyList_Check(source) ? PyList_AsTuple(source) : CALL(links.size, source);
    if (!demand.sizes)
        return -1;
    int result = range->bound == BOUND_SUBSCRIPTS ? add_subscripts(call, demand, wraps)
                 : range->bound == BOUND_PRODUCT  ? add_within_product(call, demand, wraps)
                                                  : add_along_dimension(call, range, demand, wraps);
    Py_DECREF(demand.sizes);
    return result;
}

static int add_range(Call *call, const Range *range)
{
    int skips = condition_holds(range->skips, call);
    int waits = skips ? skips : condition_holds(range->waits, call);
    if (skips || waits < 0)
        return waits < 0 ? -1 : 0;
    PyObject *const *values = call->values;
    Demand demand = {.subject = range->subject,
                     .values = values[range->operand],
                     .low = values[range->low],
                     .high = values[range->high],
                     .exempt = values[range->exempt],
                     .substitute = waits ? Py_None : values[range->substitute],
                     .sizes = Py_None,
                     .passed = shape_as_passed(values[range->operand], range->passed_as),
                     .kinds = range->kinds,
                     .operand = range->operand,
                     .item = NOWHERE,
                     .source = range->source};
    if (!demand.passed)
        return -1;
    int result =
        range->bound == BOUND_BETWEEN ? add(call, &demand) : add_bounded(call, range, demand);
    Py_DECREF(demand.passed);
    return result;
}

PyObject *call_arguments(const Call *call)
{
    PyObject *arguments = PyTuple_New(PyTuple_GET_SIZE(call->kernel->names));
    for (Py_ssize_t i = 0; arguments && i < PyTuple_GET_SIZE(arguments); i++)
        PyTuple_SET_ITEM(arguments, i, Py_NewRef(call->values[i]));
    return arguments;
}

static int add_encoded(Call *call, PyObject *encoded)
{
    Demand demand = {.item = NOWHERE};
    if (!PyArg_Parse(encoded, "(OOOOOOOOiii)", &demand.subject, &demand.values, &demand.low,
                     &demand.high, &demand.exempt, &demand.substitute, &demand.sizes,
                     &demand.passed, &demand.kinds, &demand.operand, &demand.source))
        return -1;
    size_t count = (size_t)PyTuple_GET_SIZE(call->kernel->names);
    if ((size_t)demand.operand >= count || (size_t)demand.source >= count)
        return malformed("a rule names an argument that the op does not have");
    return add(call, &demand);
}

static int add_derived(Call *call)
{
    PyObject *arguments = call_arguments(call);
    PyObject *derived = arguments ? CALL_PYTHON(call->kernel->derive, arguments) : NULL;
    Py_XDECREF(arguments);
    Py_ssize_t count = derived ? PyList_Size(derived) : -1;
    int result = count < 0 ? -1 : 0;
    for (Py_ssize_t i = 0; i < count && !result; i++)
        result = add_encoded(call, PyList_GET_ITEM(derived, i));
    Py_XDECREF(derived);
    return result;
}

int demands_gather(Call *call)
{
    const GuardKernel *kernel = call->kernel;
    for (int i = 0; i < kernel->range_count; i++) {
        if (add_range(call, &kernel->ranges[i]) < 0)
            return -1;
    }
    return kernel->derive == Py_None ? 0 : add_derived(call);
}
