/* Where in the program an op ran, and where each recent node of autograd was made. No GIL. */
#ifndef CUDADBG_SITES_H
#define CUDADBG_SITES_H

#include "python/stacks.h"
#include "torch_abi.h"

typedef struct {
    Stack *stack;
    const void *module, *outermost_module; /* addresses to compare, and no references */
    u64 serial;                            /* tells one op at a line from the next */
} Site;

/* The code that runs a Module, which is its first argument. */
extern _Atomic(const void *) module_call_code;

/* Release the stack of each site that these give. */
Site site_here(void);
Site site_copy(Site site);
/* All NULL if the node is too old, or was made before the trace began. */
Site site_of_node(NodeId node);

/* Notes that this line has made the nodes from `first` on, but for those that are noted already.
 * `here` may be NULL. */
void sites_note_nodes(NodeId first, const Site *here);

#endif
