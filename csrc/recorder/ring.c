#include "ring.h"
#include "nodes.h"
#include "os/system.h"

static Entry ring[RING_SIZE];
static u64 added;
static BriefLock lock;
static _Atomic(void (*)(void)) add_listener;

void entry_take_stacks(Entry *entry)
{
    entry->stack = stack_capture();
    entry->forward = nodes_running_stack();
    if (backward_context(entry->backward) || entry->forward)
        entry->flags |= LAUNCH_IN_BACKWARD;
}

void entry_release(const Entry *entry)
{
    stack_release(entry->stack);
    if (entry->forward)
        stack_release(entry->forward);
    for (int i = 0; i < BACKWARD_CALLERS; i++) {
        if (entry->backward[i])
            stack_release(entry->backward[i]);
    }
}

static bool is_in_checkpoint(const Frame *frame)
{
    static const char file[] = "/torch/utils/checkpoint.py";
    const char *found = strstr(frame->filename, file);
    return found && !found[sizeof file - 1];
}

static bool is_recomputed(const Stack *stack)
{
    for (int i = 0; stack && i < stack->depth; i++) {
        const Frame *frame = stack->frames[i];
        if (strcmp(frame->function, "unpack_hook") == 0 && is_in_checkpoint(frame))
            return true;
    }
    return false;
}

int entry_forward_depth(const Entry *entry)
{
    const Stack *forward = entry->forward;
    if (!forward || !is_recomputed(entry->stack))
        return forward ? forward->depth : 0;
    /* The first node that needs a checkpoint's tensors runs all of its lines again. That work is
     * not the node's own, so the stack ends at the call of checkpoint(). */
    for (int depth = 0; depth < forward->depth; depth++) {
        if (is_in_checkpoint(forward->frames[forward->depth - 1 - depth]))
            return depth;
    }
    return 0;
}

void ring_add(const Entry *entry)
{
    brief_lock_acquire(&lock);
    Entry *place = &ring[added++ % RING_SIZE];
    Entry oldest = *place;
    *place = *entry;
    brief_lock_release(&lock);
    entry_release(&oldest);
    void (*listener)(void) = add_listener;
    if (listener)
        listener();
}

void ring_on_add(void (*listener)(void))
{
    add_listener = listener;
}

void ring_peek(Log *log)
{
    u64 end = added;
    log->count = 0;
    for (u64 i = end < RING_SIZE ? 0 : end - RING_SIZE; i < end; i++) {
        log->entries[log->count] = ring[i % RING_SIZE];
        log->count += log->entries[log->count].markers != NULL; /* or it is still being written */
    }
}

void ring_copy(Log *log)
{
    brief_lock_acquire(&lock);
    ring_peek(log);
    for (const Entry *entry = log->entries; entry < log->entries + log->count; entry++) {
        stack_retain(entry->stack);
        stack_retain(entry->forward);
        for (int i = 0; i < BACKWARD_CALLERS; i++)
            stack_retain(entry->backward[i]);
    }
    brief_lock_release(&lock);
}

void ring_release_copy(const Log *log)
{
    for (int i = 0; i < log->count; i++)
        entry_release(&log->entries[i]);
}

void ring_before_fork(void)
{
    brief_lock_acquire(&lock);
}

void ring_after_fork(bool in_child)
{
    /* The parent's entries stay in place, to be released as they are overwritten. */
    if (in_child)
        added = 0;
    brief_lock_release(&lock);
}
