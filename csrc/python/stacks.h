/* Python stacks, read without the GIL and interned: a repeated call site allocates nothing. */
#ifndef CUDADBG_STACKS_H
#define CUDADBG_STACKS_H

#include "errors.h"

#include <stdatomic.h>
#include <stdint.h>

enum { STACK_MAX_DEPTH = 256 };

/* Names one instruction of one code object. `version` tells apart code objects that lived at the
 * same address. `code` is never followed after interning: the object may be gone. */
typedef struct {
    const void *code;
    uint32_t version;
    uint32_t offset;
} FrameKey;

typedef struct {
    atomic_int references;
    FrameKey key;
    int line, end_line, column, end_column; /* -1 where Python has none */
    int cell;             /* the notebook cell that was running when this was first seen, or 0 */
    const char *function; /* UTF-8, stored after `filename` */
    char filename[];
} Frame;

typedef struct {
    atomic_int references;
    int depth;
    uint64_t hash;
    Frame *frames[]; /* innermost first; then their keys again, side by side for comparing */
} Stack;

int stacks_init(PyObject *module);

/* These hold the caches' lock across a fork, so that the child never finds them half updated. */
void stacks_before_fork(void);
void stacks_after_fork(void);

/* The calling thread's stack, as a new reference; NULL if it has no Python frames or memory is
 * short. It works with or without the GIL, and never takes it. */
Stack *stack_capture(void);

/* The same, with the frames of `outer` around this thread's own. */
Stack *stack_capture_inside(const Stack *outer);

/* A thread's frames, innermost first, with no lock or allocation. Returns how many. Reading those
 * of another thread that is running can crash. */
int stack_peek(const PyThreadState *thread, FrameKey keys[STACK_MAX_DEPTH]);

/* The first argument of the innermost and of the outermost running call of `code` in this thread,
 * or NULL. They are addresses to compare, and no references. It needs no GIL. */
void stack_first_arguments(const void *code, const void **innermost, const void **outermost);

/* These accept NULL and need no GIL. */
Stack *stack_retain(Stack *stack);
void stack_release(Stack *stack);

/* A tuple of _core.StackFrame, outermost first. */
PyObject *stack_to_python(const Stack *stack);

extern PyMethodDef stacks_methods[];

#endif
