#include "ring.h"
#include "os/system.h"

/* A driver queues about a thousand launches on a stream before it makes the host wait. */
enum { RING_SIZE = 16384 };

static Entry ring[RING_SIZE];
static u64 added;
static Lock lock = LOCK_INITIALIZER;
static _Atomic(void (*)(void)) add_listener;

static void release(const Entry *entry)
{
    stack_release(entry->stack);
    for (int i = 0; i < BACKWARD_CALLERS; i++) {
        if (entry->backward[i])
            stack_release(entry->backward[i]);
    }
}

void ring_add(const Entry *entry)
{
    lock_acquire(&lock);
    Entry *place = &ring[added++ % RING_SIZE];
    Entry oldest = *place;
    *place = *entry;
    lock_release(&lock);
    release(&oldest);
    void (*listener)(void) = add_listener;
    if (listener)
        listener();
}

void ring_on_add(void (*listener)(void))
{
    add_listener = listener;
}

static bool was_running(const Entry *entry)
{
    u64 progress = markers_progress(entry->markers);
    bool never_started = entry->flags & LAUNCH_START_MARKED && progress % 2 == 0 &&
                         entry->markers->way != MARK_NOT_AT_ALL;
    return entry->flags & LAUNCH_ACCEPTED && entry->number == progress / 2 + 1 && !never_started;
}

static bool is_on(const Entry *entry, DeviceSet devices)
{
    return entry->markers && devices >> entry->markers->device->ordinal & 1;
}

int ring_suspects(DeviceSet dead, const Entry **suspects, int most)
{
    int count = 0;
    u64 end = added;
    for (u64 i = end < RING_SIZE ? 0 : end - RING_SIZE; i < end; i++) {
        const Entry *entry = &ring[i % RING_SIZE];
        if (!is_on(entry, dead))
            continue;
        if (entry->flags & LAUNCH_PROVEN) {
            suspects[0] = entry;
            return 1;
        }
        if (count < most && was_running(entry))
            suspects[count++] = entry;
    }
    return count;
}

int ring_likeliest_device(DeviceSet dead)
{
    const Entry *likeliest = NULL;
    ring_suspects(dead, &likeliest, 1);
    u64 end = added;
    for (u64 age = 1; !likeliest && age <= Py_MIN(end, (u64)RING_SIZE); age++) {
        const Entry *entry = &ring[(end - age) % RING_SIZE];
        likeliest = entry->flags & LAUNCH_ACCEPTED && is_on(entry, dead) ? entry : NULL;
    }
    return likeliest ? likeliest->markers->device->ordinal : -1;
}

PyObject *likeliest_device(PyObject *Py_UNUSED(module), PyObject *args)
{
    DeviceSet dead = 0;
    if (!PyArg_ParseTuple(args, "K", &dead))
        return NULL;
    int ordinal = -1;
    Py_BEGIN_ALLOW_THREADS
    lock_acquire(&lock);
    ordinal = ring_likeliest_device(dead);
    lock_release(&lock);
    ordinal = ordinal < 0 ? device_current() : ordinal;
    Py_END_ALLOW_THREADS
    return PyLong_FromLong(ordinal);
}

static size_t copy_entries(int ordinal, Entry *copies)
{
    size_t count = 0;
    lock_acquire(&lock);
    for (u64 i = added < RING_SIZE ? 0 : added - RING_SIZE; i < added; i++) {
        const Entry *entry = &ring[i % RING_SIZE];
        if (entry->markers->device->ordinal != ordinal)
            continue;
        copies[count++] = *entry;
        stack_retain(entry->stack);
        for (int k = 0; k < BACKWARD_CALLERS; k++)
            stack_retain(entry->backward[k]);
    }
    lock_release(&lock);
    return count;
}

/* A borrowed reference. Thousands of entries share a few stacks, so each is converted once. */
static PyObject *shared_stack(PyObject *converted, const Stack *stack)
{
    PyObject *key = PyLong_FromUnsignedLongLong((uintptr_t)stack);
    PyObject *frames = key ? PyDict_GetItemWithError(converted, key) : NULL;
    if (!frames && !PyErr_Occurred()) {
        PyObject *made = stack_to_python(stack);
        frames = made ? PyDict_SetDefault(converted, key, made) : NULL;
        Py_XDECREF(made);
    }
    Py_XDECREF(key);
    return frames;
}

static PyObject *entry_to_python(const Entry *entry, PyObject *converted)
{
    PyObject *stack = shared_stack(converted, entry->stack);
    PyObject *first = stack ? shared_stack(converted, entry->backward[0]) : NULL;
    PyObject *second = first ? shared_stack(converted, entry->backward[1]) : NULL;
    if (!second)
        return NULL;
    return Py_BuildValue("(nKyiO(OO))", (Py_ssize_t)(entry->markers - markers_at(0)), entry->number,
                         entry->name, entry->flags, stack, first, second);
}

static PyObject *entries_to_python(const Entry *entries, size_t count)
{
    PyObject *converted = PyDict_New();
    PyObject *list = converted ? PyList_New((Py_ssize_t)count) : NULL;
    for (size_t i = 0; list && i < count; i++) {
        PyObject *item = entry_to_python(&entries[i], converted);
        if (item)
            PyList_SET_ITEM(list, (Py_ssize_t)i, item);
        else
            Py_CLEAR(list);
    }
    Py_XDECREF(converted);
    return list;
}

/* (device, launched, progress, way) for every markers, by its number. */
static PyObject *tracks_to_python(void)
{
    int count = markers_count();
    PyObject *list = PyList_New(count);
    for (int i = 0; list && i < count; i++) {
        const StreamMarkers *markers = markers_at(i);
        PyObject *item = Py_BuildValue("(iKKi)", markers->device->ordinal, (u64)markers->launched,
                                       markers_progress(markers), (int)markers->way);
        if (item)
            PyList_SET_ITEM(list, i, item);
        else
            Py_CLEAR(list);
    }
    return list;
}

PyObject *ring_snapshot(PyObject *Py_UNUSED(module), PyObject *args)
{
    int ordinal = 0;
    if (!PyArg_ParseTuple(args, "i", &ordinal))
        return NULL;
    /* Copied out first: building Python objects can run code that launches. */
    Entry *copies = malloc(sizeof ring);
    if (!copies)
        return PyErr_NoMemory();
    size_t count = copy_entries(ordinal, copies);
    PyObject *streams = tracks_to_python();
    PyObject *entries = streams ? entries_to_python(copies, count) : NULL;
    PyObject *snapshot = entries ? PyTuple_Pack(2, streams, entries) : NULL;
    Py_XDECREF(streams);
    Py_XDECREF(entries);
    for (size_t i = 0; i < count; i++)
        release(&copies[i]);
    free(copies);
    return snapshot;
}

static void lock_ring(void)
{
    lock_acquire(&lock);
}

static void unlock_ring(void)
{
    lock_release(&lock);
}

/* The parent's entries stay in place, to be released as they are overwritten. */
static void empty_ring(void)
{
    added = 0;
    unlock_ring();
}

int ring_init(PyObject *module)
{
    if (!system_on_fork(lock_ring, unlock_ring, empty_ring)) {
        PyErr_NoMemory();
        return -1;
    }
    if (PyModule_AddIntMacro(module, LAUNCH_ACCEPTED) < 0 ||
        PyModule_AddIntMacro(module, LAUNCH_MET_FAULT) < 0 ||
        PyModule_AddIntMacro(module, LAUNCH_PROVEN) < 0 ||
        PyModule_AddIntMacro(module, LAUNCH_START_MARKED) < 0 ||
        PyModule_AddIntMacro(module, LAUNCH_RACED) < 0 ||
        PyModule_AddIntMacro(module, LAUNCH_IN_BACKWARD) < 0)
        return -1;
    return PyModule_AddIntMacro(module, LAUNCH_IS_KERNEL);
}
