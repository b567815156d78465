#include "sites.h"
#include "surveys.h"

enum { NODES_KEPT = 1 << 16, THREAD_SPACING = 20011 };

typedef struct {
    NodeId node;
    Site site;
} Entry;

_Atomic(const void *) module_call_code;
static Entry entries[NODES_KEPT];

Site site_here(void)
{
    static _Atomic u64 count;
    Site site = {.stack = stack_capture(), .serial = ++count};
    stack_first_arguments(module_call_code, &site.module, &site.outermost_module);
    return site;
}

Site site_copy(Site site)
{
    stack_retain(site.stack);
    return site;
}

static Entry *entry_for(NodeId node)
{
    return &entries[(node.number + node.thread * THREAD_SPACING) % NODES_KEPT];
}

static bool holds(const Entry *entry, NodeId node)
{
    return entry->node.thread == node.thread && entry->node.number == node.number;
}

Site site_of_node(NodeId node)
{
    const Entry *entry = entry_for(node);
    lock_acquire(&trace_lock);
    Site site = holds(entry, node) ? site_copy(entry->site) : (Site){0};
    lock_release(&trace_lock);
    return site;
}

void sites_note_nodes(NodeId first, const Site *here)
{
    u64 end = abi_next_node().number;
    if (end == first.number)
        return;
    Site site = here ? site_copy(*here) : site_here();
    lock_acquire(&trace_lock);
    for (NodeId node = first; node.number < end; node.number++) {
        Entry *entry = entry_for(node);
        if (!holds(entry, node)) {
            Stack *old = entry->site.stack;
            *entry = (Entry){node, site_copy(site)};
            stack_release(old); /* last, since another thread may fork at any point */
        }
    }
    lock_release(&trace_lock);
    stack_release(site.stack);
}
