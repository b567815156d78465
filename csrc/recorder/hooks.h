/* The functions that stand in for those that launch. Each has an address of its own, its entrance,
 * and lasts for good. Nothing here needs the GIL. */
#ifndef CUDADBG_HOOKS_H
#define CUDADBG_HOOKS_H

#include "calls.h"
#include "os/libraries.h"

/* Gives `wanted` its symbol and name. False unless `name` is a function to redirect. */
bool hook_describe(Hook *wanted, const char *name);

/* Finds or makes the hook for `wanted`, which has its target too; NULL if there is no room left.
 * `importer` may be NULL, for a function that was looked up at run time. */
const Hook *hooks_add(Hook *wanted, const Library *importer);

/* The hook that has this entrance, or NULL. */
const Hook *hooks_entered_at(const void *address);

/* What a library should call at present: the entrance, or the real function. */
void *hook_address(const Hook *hook);

typedef enum { HOOKS_NONE, HOOKS_FOR_GRAPHS, HOOKS_ALL } HookSet;

/* Chooses the hooks that act; the others only pass their calls on. Returns the earlier choice. */
HookSet hooks_choose(HookSet set);
HookSet hooks_chosen(void);

/* How many functions have found no room, ever. */
int hooks_missed(void);

void hooks_before_fork(void);
void hooks_after_fork(void);

#endif
