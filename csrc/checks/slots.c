#include "slots.h"
#include "gpu/queries.h"
#include "gpu/wait.h"

#include <stddef.h>

/* Graphs may take only half, so that plain checks always have slots to cycle through. */
enum { MAX_PERMANENT = VERDICT_SLOTS / 2 };

/* The slots of one Device. Never freed, as its Device is not. */
typedef struct Pool {
    Device *device;
    unsigned used, permanent_count;
    u64 tickets;
    u64 queued, collected; /* how many slots have entered the queue, and left it */
    Slot *free, *oldest, *newest, *permanent;
    struct Pool *next;
    Slot slots[VERDICT_SLOTS];
} Pool;

static Pool *pools;

/* BadValues of deferred checks, for Python to take. */
static PyObject *failed;

static Pool *pool_of(const Slot *slot)
{
    return (Pool *)((char *)(slot - slot->index) - offsetof(Pool, slots));
}

static Verdict *verdict_of(const Slot *slot)
{
    return &slot->device->pinned->verdicts[slot->index];
}

/* Tickets only grow, so this stays true after another thread has reused the slot. */
static bool has_reached(const Verdict *verdict, u64 ticket)
{
    return __atomic_load_n(&verdict->done, __ATOMIC_ACQUIRE) >= ticket;
}

static bool has_failed(const Slot *slot)
{
    return __atomic_load_n(&verdict_of(slot)->failed, __ATOMIC_ACQUIRE) != 0;
}

/* The slot's BadValue, or None. The verdict is claimed before any Python code can run, so that no
 * other thread reports it too. */
static PyObject *take_bad_value(Slot *slot)
{
    if (!has_failed(slot))
        Py_RETURN_NONE;
    Verdict verdict = *verdict_of(slot);
    __atomic_store_n(&verdict_of(slot)->failed, 0, __ATOMIC_RELEASE);
    if (!slot->subject.spec)
        Py_RETURN_NONE;
    return bad_value_new(&slot->subject, &verdict.tally, verdict.first_key);
}

static int report_if_failed(Slot *slot)
{
    if (!has_failed(slot))
        return 0;
    /* A garbage collection could switch to a thread that finds the failure in neither place, and
     * lets its optimizer step. */
    int was_enabled = PyGC_Disable();
    PyObject *bad_value = take_bad_value(slot);
    int result = bad_value ? 0 : -1;
    if (bad_value && bad_value != Py_None)
        result = PyList_Append(failed, bad_value);
    Py_XDECREF(bad_value);
    if (was_enabled)
        PyGC_Enable();
    return result;
}

void slot_retire(Slot *slot)
{
    subject_clear(&slot->subject);
    Py_CLEAR(slot->kept);
}

void slot_give_back(Slot *slot)
{
    slot_retire(slot);
    Pool *pool = pool_of(slot);
    slot->next = pool->free;
    pool->free = slot;
}

void slot_defer(Slot *slot)
{
    Pool *pool = pool_of(slot);
    slot->next = NULL;
    *(pool->oldest ? &pool->newest->next : &pool->oldest) = slot;
    pool->newest = slot;
    pool->queued++;
}

void slot_keep_for_replays(Slot *slot)
{
    /* A graph's memory is its owner's to keep. */
    Py_CLEAR(slot->kept);
    slot->subject.thread = 0;
    Pool *pool = pool_of(slot);
    slot->next = pool->permanent;
    pool->permanent = slot;
    pool->permanent_count++;
}

static int collect_pool(Pool *pool)
{
    while (pool->oldest && has_reached(verdict_of(pool->oldest), pool->oldest->ticket)) {
        /* Unlinked first: what follows can run Python code, and so other threads. */
        Slot *slot = pool->oldest;
        pool->oldest = slot->next;
        pool->collected++;
        int result = report_if_failed(slot);
        slot_give_back(slot);
        if (result < 0)
            return -1;
    }
    for (Slot *slot = pool->permanent; slot; slot = slot->next) {
        if (has_failed(slot) && report_if_failed(slot) < 0)
            return -1;
    }
    return 0;
}

int slots_collect(void)
{
    for (Pool *pool = pools; pool; pool = pool->next) {
        if (collect_pool(pool) < 0)
            return -1;
    }
    return 0;
}

typedef struct {
    const Device *device;
    Verdict *verdict;
    u64 ticket;
    CUevent event;
} Awaited;

static Status poll_verdict(void *subject)
{
    const Awaited *awaited = subject;
    if (has_reached(awaited->verdict, awaited->ticket))
        return STATUS_OK;
    if (device_was_reset(awaited->device)) {
        /* The kernel is gone, and so is the event. */
        __atomic_store_n(&awaited->verdict->done, awaited->ticket, __ATOMIC_RELEASE);
        return STATUS_OK;
    }
    /* The event is how a fault, which would leave the verdict unwritten for ever, is noticed. */
    Status status = CU(cuEventQuery, awaited->event);
    if (has_reached(awaited->verdict, awaited->ticket))
        return STATUS_OK;
    return status.code ? status : (Status){CUDA_ERROR_UNKNOWN, "cuEventQuery"};
}

static int wait_for_slot(const Slot *slot, int64_t deadline_ns)
{
    Awaited awaited = {slot->device, verdict_of(slot), slot->ticket, slot->event};
    if (has_reached(awaited.verdict, awaited.ticket))
        return 1;
    return wait_until(slot->device->ordinal, poll_verdict, &awaited, deadline_ns);
}

PyObject *slot_await(Slot *slot)
{
    if (wait_for_slot(slot, WAIT_FOREVER) < 0) {
        /* The kernel may still write here. */
        subject_clear(&slot->subject);
        slot_defer(slot);
        return NULL;
    }
    PyObject *bad_value = take_bad_value(slot);
    slot_give_back(slot);
    return bad_value;
}

static Pool *find_pool(Device *device)
{
    for (Pool *pool = pools; pool; pool = pool->next) {
        if (pool->device == device)
            return pool;
    }
    Pool *pool = calloc(1, sizeof *pool);
    if (!pool) {
        PyErr_NoMemory();
        return NULL;
    }
    pool->device = device;
    pool->next = pools;
    pools = pool;
    return pool;
}

Slot *slot_take(Device *device, bool permanent)
{
    Pool *pool = find_pool(device);
    if (!pool)
        return NULL;
    if (permanent && pool->permanent_count >= MAX_PERMANENT) {
        refuse("graph_slots", "%d", MAX_PERMANENT);
        return NULL;
    }
    while (!pool->free && pool->used == VERDICT_SLOTS) {
        if (!pool->oldest) {
            refuse("slots", "%d", VERDICT_SLOTS);
            return NULL;
        }
        if (wait_for_slot(pool->oldest, WAIT_FOREVER) < 0 || collect_pool(pool) < 0)
            return NULL;
    }
    Slot *slot = pool->free;
    if (slot) {
        pool->free = slot->next;
    } else {
        slot = &pool->slots[pool->used];
        slot->device = device;
        slot->index = pool->used++;
    }
    slot->ticket = ++pool->tickets;
    return slot;
}

/* collect(): also finds failures that stand behind an unfinished check, as after a fault. */
static PyObject *collect(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    if (slots_collect() < 0)
        return NULL;
    for (Pool *pool = pools; pool; pool = pool->next) {
        Slot *slot = pool->oldest;
        while (slot) {
            if (!has_failed(slot) || !slot->subject.spec) {
                slot = slot->next;
                continue;
            }
            /* The subject is taken out and the walk restarted: other threads may change the queue
             * while the BadValue is built. */
            Slot taken = *slot;
            slot->subject = (Subject){0};
            int result = report_if_failed(&taken);
            subject_clear(&taken.subject);
            if (result < 0)
                return NULL;
            slot = pool->oldest;
        }
    }
    Py_RETURN_NONE;
}

/* Returns 1 when done, 0 at the deadline, or -1. */
static int drain(Pool *pool, int64_t deadline_ns)
{
    u64 goal = pool->queued;
    /* The newest first: on one stream, that is the only wait. */
    for (const Slot *slot = pool->newest; pool->collected < goal; slot = pool->oldest) {
        int done = wait_for_slot(slot, deadline_ns);
        if (done <= 0)
            return done;
        if (collect_pool(pool) < 0)
            return -1;
    }
    return 1;
}

/* wait_for_checks(seconds) -> whether the deferred checks made so far finished in that time. It
 * does not wait for graph replays. */
static PyObject *wait_for_checks(PyObject *Py_UNUSED(module), PyObject *limit)
{
    double seconds = PyFloat_AsDouble(limit);
    if (PyErr_Occurred())
        return NULL;
    int64_t deadline_ns = deadline_after(seconds);
    int done = 1;
    for (Pool *pool = pools; pool && done == 1; pool = pool->next)
        done = drain(pool, deadline_ns);
    return done < 0 ? NULL : PyBool_FromLong(done);
}

/* The ordinals of the devices whose captured graphs hold checks. */
static PyObject *devices_with_graphs(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    DeviceSet devices = 0;
    for (const Pool *pool = pools; pool; pool = pool->next)
        devices |= pool->permanent ? device_bit(pool->device->ordinal) : 0;
    return devices_to_python(&devices);
}

static bool exposes_bad_values(const Slot *slot)
{
    return slot->subject.spec && !slot->subject.replaced && has_failed(slot);
}

DeviceSet slots_devices_with_failed_checks(void)
{
    DeviceSet devices = 0;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(failed); i++) {
        int device = bad_value_exposed_device(PyList_GET_ITEM(failed, i));
        devices |= device == ON_HOST ? 0 : device_bit(device);
    }
    for (const Pool *pool = pools; pool; pool = pool->next) {
        for (unsigned i = 0; i < pool->used; i++)
            devices |= exposes_bad_values(&pool->slots[i]) ? device_bit(pool->device->ordinal) : 0;
    }
    return devices;
}

bool slots_have_failures(void)
{
    for (const Pool *pool = pools; pool; pool = pool->next) {
        for (unsigned i = 0; i < pool->used; i++) {
            if (pool->slots[i].subject.spec && has_failed(&pool->slots[i]))
                return true;
        }
    }
    return PyList_GET_SIZE(failed) > 0;
}

static PyObject *devices_with_failed_checks(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    return PyLong_FromUnsignedLongLong(slots_devices_with_failed_checks());
}

void slots_after_fork(void)
{
    /* The parent's checks are the parent's to report, and its pinned memory is not mapped here. */
    pools = NULL;
}

int slots_init(PyObject *module)
{
    failed = PyList_New(0);
    return failed ? PyModule_AddObjectRef(module, "failed", failed) : -1;
}

PyMethodDef slots_methods[] = {
    {"collect", collect, METH_NOARGS, NULL},
    {"devices_with_failed_checks", devices_with_failed_checks, METH_NOARGS, NULL},
    {"devices_with_graphs", devices_with_graphs, METH_NOARGS, NULL},
    {"wait_for_checks", wait_for_checks, METH_O, NULL},
    {0},
};
