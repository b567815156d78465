#include "slots.h"
#include "gpu/wait.h"
#include "graphs.h"

#include <stddef.h>

/* The slots of one Device. Never freed, as its Device is not. */
typedef struct Pool {
    Device *device;
    unsigned used;
    u64 tickets;
    u64 queued, collected; /* how many slots have entered the queue, and left it */
    Slot *free, *oldest, *newest;
    struct Pool *next;
    Slot slots[VERDICT_SLOTS];
} Pool;

static Pool *pools;
const OtherChecks *other_checks;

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

static int collect_pool(Pool *pool)
{
    while (pool->oldest && has_reached(verdict_of(pool->oldest), pool->oldest->ticket)) {
        /* Unlinked first: what follows can run Python code, and so other threads. */
        Slot *slot = pool->oldest;
        pool->oldest = slot->next;
        pool->collected++;
        int result = verdict_report(verdict_of(slot), &slot->subject);
        slot_give_back(slot);
        if (result < 0)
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
    return graphs_collect();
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
    PyObject *bad_value = verdict_take(verdict_of(slot), &slot->subject);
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

Slot *slot_take(Device *device)
{
    Pool *pool = find_pool(device);
    if (!pool)
        return NULL;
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
    if (slots_collect() < 0 || (other_checks && other_checks->collect() < 0))
        return NULL;
    for (Pool *pool = pools; pool; pool = pool->next) {
        Slot *slot = pool->oldest;
        while (slot) {
            if (!verdict_has_failed(verdict_of(slot)) || !slot->subject.spec) {
                slot = slot->next;
                continue;
            }
            /* The subject is taken out and the walk restarted: other threads may change the queue
             * while the BadValue is built. */
            Subject taken = slot->subject;
            slot->subject = (Subject){0};
            int result = verdict_report(verdict_of(slot), &taken);
            subject_clear(&taken);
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
    int done = other_checks ? other_checks->wait(deadline_ns) : 1;
    for (Pool *pool = pools; pool && done == 1; pool = pool->next)
        done = drain(pool, deadline_ns);
    return done < 0 ? NULL : PyBool_FromLong(done);
}

DeviceSet slots_devices_with_failed_checks(void)
{
    DeviceSet devices = verdicts_exposed_devices() | graphs_exposed_devices();
    for (const Pool *pool = pools; pool; pool = pool->next) {
        for (const Slot *slot = pool->slots; slot < pool->slots + pool->used; slot++) {
            if (verdict_exposes_bad_values(verdict_of(slot), &slot->subject))
                devices |= device_bit(pool->device->ordinal);
        }
    }
    return devices;
}

bool slots_have_failures(void)
{
    for (const Pool *pool = pools; pool; pool = pool->next) {
        for (unsigned i = 0; i < pool->used; i++) {
            if (pool->slots[i].subject.spec && verdict_has_failed(verdict_of(&pool->slots[i])))
                return true;
        }
    }
    return graphs_have_failures() || verdicts_have_failures() ||
           (other_checks && other_checks->has_news());
}

static PyObject *devices_with_failed_checks(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    return PyLong_FromUnsignedLongLong(slots_devices_with_failed_checks());
}

void slots_after_fork(void)
{
    /* The parent's checks are the parent's to report, and its pinned memory is not mapped here. */
    pools = NULL;
    graphs_after_fork();
}

int slots_init(PyObject *module)
{
    return verdicts_init(module) < 0 ? -1 : PyModule_AddFunctions(module, graphs_methods);
}

PyMethodDef slots_methods[] = {
    {"collect", collect, METH_NOARGS, NULL},
    {"devices_with_failed_checks", devices_with_failed_checks, METH_NOARGS, NULL},
    {"wait_for_checks", wait_for_checks, METH_O, NULL},
    {0},
};
