/* Which functions the recorder redirects, and how to read their arguments. */
#ifndef CUDADBG_SYMBOLS_H
#define CUDADBG_SYMBOLS_H

#include <stdbool.h>

typedef enum {
    ROLE_KERNEL,
    ROLE_LIBRARY,
    ROLE_GRAPH,
    ROLE_COPY,
    ROLE_COLLECTIVE,
    ROLE_WAIT,
    ROLE_WAIT_FOR_ALL,
    /* The rest queue no work and wait for none. */
    ROLE_GROUP_START,
    ROLE_GROUP_END,
    ROLE_GRAPH_CALL,
    ROLE_LAST_ERROR,
    ROLE_NCCL_PROGRESS,
    ROLE_NEW_PLAN,
    ROLE_PLAN_STREAM,
    ROLE_UNLOAD,
    ROLE_FREE,
    ROLE_LOOKUP,
} Role;

/* How a launch says which kernel it runs. */
typedef enum { KERNEL_UNNAMED, KERNEL_HOST_STUB, KERNEL_HANDLE } KernelForm;

enum { STREAM_IN_CONFIG = -1, STREAM_OF_PLAN = -2, STREAM_IS_DEFAULT = -3, STREAM_IN_LIST = -4 };

typedef struct {
    const char *pattern; /* as for fnmatch */
    Role role;
    /* Counted in integer words, of which a dim3 takes two. With STREAM_IN_CONFIG, word 0 points to
     * a launch configuration and the kernel is word 1; otherwise a kernel is word 0. */
    int stream_word;
    KernelForm kernel;
    const char *stream_getter; /* for a library whose handle, in word 0, holds the stream */
    unsigned pointer_words;    /* one bit for each word that is the address of an operand */
} Symbol;

/* A quick first test, which every function to redirect passes. */
bool symbol_has_known_prefix(const char *name);

/* NULL unless the function is one to redirect. `name` has no _ptsz or _ptds suffix. */
const Symbol *symbol_find(const char *name);

#endif
