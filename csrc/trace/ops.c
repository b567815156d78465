#include "ops.h"
#include "python/records.h"
#include "surveys.h"

enum { STORAGE_BUCKETS = 1 << 14, MOST_SPARES = 512, MOST_SPARE_ROOM = 9 };

static const char capsule_name[] = "cudadbg.stack";
static PyTypeObject *op_type, *operand_type, *site_type;
static Op *oldest, *newest;
/* Finished ops are used again, since allocating one costs as much as describing its operands. */
static Op *spares;
static int spare_count;
static atomic_bool wants_all;
/* How many of the storages that Python is following fall in each bucket. */
static atomic_int followed[STORAGE_BUCKETS];

int ops_init(PyObject *module)
{
    op_type = RECORD_TYPE(module, "TracedOp", "name", "before", "after", "site", "forward", "node",
                          "is_from_python", "is_scaled", "thread", "checks_made", "serial");
    operand_type = op_type
                       ? RECORD_TYPE(module, "TracedOperand", "kind", "place", "item", "device",
                                     "dtype", "shape", "strides", "storage", "start", "end", "nans",
                                     "plus_infs", "minus_infs", "zeros", "low", "high", "first")
                       : NULL;
    site_type = operand_type ? RECORD_TYPE(module, "TracedSite", "stack", "module",
                                           "outermost_module", "serial")
                             : NULL;
    return site_type ? 0 : -1;
}

static atomic_int *bucket_of(u64 storage)
{
    return &followed[(storage * 0x9E3779B97F4A7C15ULL >> 40) % STORAGE_BUCKETS];
}

static Operands emptied(Operands operands, int most_room)
{
    if (operands.room <= most_room)
        return (Operands){.items = operands.items, .room = operands.room};
    free(operands.items);
    return (Operands){0};
}

/* Call it with the lock. */
static void recycle(Op *op)
{
    stack_release(op->site.stack);
    stack_release(op->forward.stack);
    int most_room = spare_count < MOST_SPARES ? MOST_SPARE_ROOM : 0;
    *op = (Op){.before = emptied(op->before, most_room),
               .after = emptied(op->after, most_room),
               .next = spares};
    if (!most_room) {
        free(op);
        return;
    }
    spares = op;
    spare_count++;
}

Op *op_new(void)
{
    lock_acquire(&trace_lock);
    Op *op = spares;
    if (op) {
        spares = op->next;
        spare_count--;
        op->next = NULL;
    }
    lock_release(&trace_lock);
    return op ?: calloc(1, sizeof *op);
}

void op_free(Op *op)
{
    lock_acquire(&trace_lock);
    recycle(op);
    lock_release(&trace_lock);
}

void ops_add(Op *op)
{
    lock_acquire(&trace_lock);
    *(oldest ? &newest->next : &oldest) = op;
    newest = op;
    lock_release(&trace_lock);
}

static bool any(const Operands *operands, bool (*test)(const Operand *operand))
{
    for (int i = operands->count - 1; i >= 0; i--) {
        if (test(&operands->items[i]))
            return true;
    }
    return false;
}

static bool is_followed(const Operand *operand)
{
    return operand->stage == SURVEYED && *bucket_of(operand->storage);
}

/* Call it with the lock. */
static bool advance(void)
{
    surveys_collect();
    for (Op *op; (op = oldest);) {
        if (any(&op->after, operand_is_waiting) || any(&op->before, operand_is_waiting))
            return false;
        if (wants_all || op->is_note || any(&op->after, operand_is_non_finite) ||
            any(&op->before, operand_is_non_finite) || any(&op->after, is_followed))
            return true;
        oldest = op->next;
        recycle(op);
    }
    return false;
}

bool ops_have_news(void)
{
    lock_acquire(&trace_lock);
    bool has_news = advance();
    lock_release(&trace_lock);
    return has_news;
}

bool ops_are_all_wanted(void)
{
    return wants_all;
}

static PyObject *extreme(const Operand *operand, int which)
{
    u64 peak = operand->census.peaks[which];
    if (operand->kind == OPERAND_NUMBER)
        return PyFloat_FromDouble(operand->number);
    if (operand->stage != SURVEYED || !peak)
        Py_RETURN_NONE;
    return key_to_python(operand->dtype,
                         which == CENSUS_MIN ? min_of_peak(peak) : max_of_peak(peak));
}

static PyObject *operand_to_python(const Operand *operand)
{
    static const char *const kinds[] = {"unread", "host", "number", "other"};
    bool is_surveyed = operand->stage == SURVEYED;
    u64 repeats = is_surveyed ? operand->repeats : 0, elements = operand->data != 0;
    for (int i = 0; operand->data && i < operand->rank; i++)
        elements += (u64)((operand->shape[i] - 1) * operand->strides[i]);
    u64 end = operand->data + (operand->dtype ? elements * (u64)operand->dtype->bytes : 0);
    const u64 *counts = operand->census.counts;
    PyObject *shape = sizes_to_python(operand->shape, operand->rank);
    PyObject *strides = shape ? sizes_to_python(operand->strides, operand->rank) : NULL;
    PyObject *low = strides ? extreme(operand, CENSUS_MIN) : NULL;
    PyObject *high = low ? extreme(operand, CENSUS_MAX) : NULL;
    PyObject *result = NULL;
    if (high)
        result = record_new(
            operand_type, "siiizOOKKKKKKKOOK", is_surveyed ? "surveyed" : kinds[operand->kind],
            operand->place, operand->item, operand->device,
            operand->dtype ? operand->dtype->name : NULL, shape, strides, operand->storage,
            operand->data, end, counts[COUNT_NANS] * repeats, counts[COUNT_PLUS_INF] * repeats,
            counts[COUNT_MINUS_INF] * repeats, counts[COUNT_ZEROS] * repeats, low, high,
            census_first_offset(&operand->census));
    Py_XDECREF(shape);
    Py_XDECREF(strides);
    Py_XDECREF(low);
    Py_XDECREF(high);
    return result;
}

static PyObject *operands_to_python(const Operands *operands)
{
    PyObject *tuple = PyTuple_New(operands->count);
    for (int i = 0; tuple && i < operands->count; i++) {
        PyObject *operand = operand_to_python(&operands->items[i]);
        if (operand)
            PyTuple_SET_ITEM(tuple, i, operand);
        else
            Py_CLEAR(tuple);
    }
    return tuple;
}

static void release_capsule(PyObject *capsule)
{
    stack_release(PyCapsule_GetPointer(capsule, capsule_name));
}

/* The stack stays in a capsule, since few are ever read. */
static PyObject *site_to_python(const Site *site)
{
    if (!site->stack)
        Py_RETURN_NONE;
    PyObject *capsule = PyCapsule_New(site->stack, capsule_name, release_capsule);
    if (!capsule)
        return NULL;
    stack_retain(site->stack);
    PyObject *result = record_new(site_type, "OKKK", capsule, (u64)(uintptr_t)site->module,
                                  (u64)(uintptr_t)site->outermost_module, site->serial);
    Py_DECREF(capsule);
    return result;
}

PyObject *ops_stack(PyObject *Py_UNUSED(module), PyObject *capsule)
{
    const Stack *stack = PyCapsule_GetPointer(capsule, capsule_name);
    return stack ? stack_to_python(stack) : NULL;
}

static PyObject *text_to_python(const char *text)
{
    return PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "replace"); /* it may be cut */
}

static PyObject *op_to_python(const Op *op)
{
    PyObject *name = text_to_python(op->name);
    PyObject *before = name ? operands_to_python(&op->before) : NULL;
    PyObject *after = before ? operands_to_python(&op->after) : NULL;
    PyObject *site = after ? site_to_python(&op->site) : NULL;
    PyObject *forward = site ? site_to_python(&op->forward) : NULL;
    PyObject *node = NULL, *result = NULL;
    if (forward)
        node = op->is_in_backward ? text_to_python(op->node) : Py_NewRef(Py_None);
    if (node)
        result =
            record_new(op_type, "OOOOOOOOkKK", name, before, after, site, forward, node,
                       op->is_from_python ? Py_True : Py_False, op->is_scaled ? Py_True : Py_False,
                       op->thread, op->checks_made, op->site.serial);
    Py_XDECREF(name);
    Py_XDECREF(before);
    Py_XDECREF(after);
    Py_XDECREF(site);
    Py_XDECREF(forward);
    Py_XDECREF(node);
    return result;
}

/* next_traced_op(wants_all) -> TracedOp | None */
PyObject *ops_next(PyObject *Py_UNUSED(module), PyObject *all)
{
    lock_acquire(&trace_lock);
    wants_all = all == Py_True;
    Op *op = advance() ? oldest : NULL;
    if (op) {
        oldest = op->next;
        wants_all = true; /* no other thread may drop one before Python has weighed this */
    }
    lock_release(&trace_lock);
    if (!op)
        Py_RETURN_NONE;
    PyObject *result = op_to_python(op);
    op_free(op);
    return result;
}

/* trace_storage(address, change): 1 asks for the ops that write there, and -1 takes that back. */
PyObject *ops_trace_storage(PyObject *Py_UNUSED(module), PyObject *args)
{
    u64 storage = 0;
    int change = 0;
    if (!PyArg_ParseTuple(args, "Ki", &storage, &change))
        return NULL;
    *bucket_of(storage) += change;
    Py_RETURN_NONE;
}

void ops_after_fork(void)
{
    oldest = newest = NULL; /* they are the parent's to report */
    spares = NULL;          /* another thread may have been changing the list */
    spare_count = 0;
}
