#include "plans.h"

#include <stdatomic.h>
#include <stdint.h>

/* As many as PyTorch keeps. A plan that loses its slot goes unrecorded until its stream is set. */
enum { PLAN_SLOTS = 4096, NO_PLAN = 0 };

static struct {
    _Atomic uint64_t key;
    _Atomic(void *) stream;
} slots[PLAN_SLOTS];

static atomic_uint epoch = 1;

static uint64_t key_of(int plan)
{
    return (uint64_t)epoch << 32 | (unsigned)plan;
}

static unsigned slot_of(int plan)
{
    return (unsigned)plan % PLAN_SLOTS;
}

void plans_set_stream(int plan, void *stream)
{
    slots[slot_of(plan)].key = NO_PLAN;
    slots[slot_of(plan)].stream = stream;
    slots[slot_of(plan)].key = key_of(plan);
}

bool plans_find_stream(int plan, void **stream)
{
    bool was_there = slots[slot_of(plan)].key == key_of(plan);
    *stream = slots[slot_of(plan)].stream;
    return was_there && slots[slot_of(plan)].key == key_of(plan);
}

void plans_forget_all(void)
{
    epoch++;
}
