/* The stack at which each of autograd's nodes was made: the forward line of its backward work. */
#ifndef CUDADBG_NODES_H
#define CUDADBG_NODES_H

#include "os/libraries.h"
#include "python/stacks.h"

/* Two functions of PyTorch's are hooked: one numbers a new node, and one runs a node. */
typedef enum { NODE_NUMBERING, NODE_RUNNING, NODE_HOOKS } NodeHook;

/* Their mangled names, which also fix their parameters. */
extern const char *const node_hook_names[NODE_HOOKS];

/* Gives what may stand in for `original` in this library, or NULL. Call it during a scan. */
void *nodes_stand_in(NodeHook hook, void *original, const Library *importer);

/* The stack of the node that this thread is running, as a new reference, or NULL. Needs no GIL. */
Stack *nodes_running_stack(void);

void nodes_before_fork(void);
void nodes_after_fork(void);

extern PyMethodDef nodes_methods[];

#endif
