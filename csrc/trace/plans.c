#include "plans.h"

enum { PLACES = 1 << 14 };

static struct {
    u64 hash; /* 0 if the place is free */
    Plan plan;
} table[PLACES];
static int used;

static u64 hash_on(u64 hash, const char *text)
{
    do
        hash = (hash ^ (unsigned char)*text) * 0x100000001B3ULL;
    while (*text++);
    return hash;
}

/* The place that has this op, or else the free one that is to have it. */
static unsigned find(const char *name, const char *overload, u64 *hash)
{
    *hash = hash_on(hash_on(0xCBF29CE484222325ULL, name), overload) | 1;
    unsigned place = (unsigned)(*hash >> 32) % PLACES;
    while (table[place].hash && table[place].hash != *hash)
        place = (place + 1) % PLACES;
    return place;
}

const Plan *plan_of(const char *name, const char *overload)
{
    u64 hash = 0;
    unsigned place = find(name, overload, &hash);
    return table[place].hash ? &table[place].plan : NULL;
}

PyObject *plans_add(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *name = NULL, *overload = NULL;
    u64 reads = 0, writes = 0, hash = 0;
    int is_view = 0, makes_tensors = 0;
    if (!PyArg_ParseTuple(args, "ssKKpp", &name, &overload, &reads, &writes, &is_view,
                          &makes_tensors))
        return NULL;
    if (used == PLACES - 1)
        return PyErr_NoMemory();
    unsigned place = find(name, overload, &hash);
    used += !table[place].hash;
    table[place].plan = (Plan){reads, writes, is_view, makes_tensors};
    table[place].hash = hash;
    Py_RETURN_NONE;
}
