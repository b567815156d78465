/* One redirected call: reading its arguments, and passing it on. */
#ifndef CUDADBG_CALLS_H
#define CUDADBG_CALLS_H

#include "kernel_names.h"
#include "symbols.h"

#include <stdbool.h>
#include <stdint.h>

/* Every redirected function returns an int and takes only integers, pointers, dim3s and at most
 * seven floats. Both ABIs assign integers and floats to places independently, so one prototype with
 * more of each than any of them takes can receive and pass on all their arguments. Reading the
 * extra ones from the caller's stack is harmless, but none may ever be assigned to. */
enum { CALL_WORDS = 36, CALL_FLOATS = 7 };

#define SIX_WORDS(X, a, b, c, d, e, f) X(a), X(b), X(c), X(d), X(e), X(f)
#define EACH_WORD(X)                                                                               \
    SIX_WORDS(X, 0, 1, 2, 3, 4, 5), SIX_WORDS(X, 6, 7, 8, 9, 10, 11),                              \
        SIX_WORDS(X, 12, 13, 14, 15, 16, 17), SIX_WORDS(X, 18, 19, 20, 21, 22, 23),                \
        SIX_WORDS(X, 24, 25, 26, 27, 28, 29), SIX_WORDS(X, 30, 31, 32, 33, 34, 35)
#define EACH_FLOAT(X) X(0), X(1), X(2), X(3), X(4), X(5), X(6)
#define WORD_PARAMETER(i) uintptr_t word##i
#define FLOAT_PARAMETER(i) double float##i
#define CALL_PARAMETERS EACH_WORD(WORD_PARAMETER), EACH_FLOAT(FLOAT_PARAMETER)

typedef struct {
    uintptr_t words[CALL_WORDS];
    double floats[CALL_FLOATS];
} Arguments;

/* One function, as one library resolves it: two CUDA runtimes can share a process. */
typedef struct {
    const Symbol *symbol;
    char name[64];
    bool per_thread; /* stream 0 means this thread's own default stream */
    int (*target)(CALL_PARAMETERS);
    /* The importing library's own, or NULL. */
    int (*get_stream)(uintptr_t handle, void *stream);
    int (*get_device)(int *ordinal);
    int (*get_function)(void *function, const void *host_stub);
    int (*peek_error)(void);
    int (*take_error)(void);
} Hook;

typedef struct {
    Role role;
    struct CUctx_st *context; /* the current one */
    struct CUstream_st *stream;
    const Hook *hook;
    const Arguments *arguments;
    const KernelName *kernel; /* NULL unless it launches one whose name is known */
} LaunchCall;

/* Returns what the real function returns. Needs no GIL. */
int call_forward(const Hook *hook, const Arguments *arguments);
int call_and_record(const Hook *hook, const Arguments *arguments);

/* The stream that the call names. NULL if it cannot be told. */
struct CUstream_st *call_stream(const Hook *hook, const Arguments *arguments);

/* For a kernel's launch: its handle or its host stub. */
static inline void *call_kernel(const Hook *hook, const Arguments *arguments)
{
    return (void *)arguments->words[hook->symbol->stream_word == STREAM_IN_CONFIG];
}

/* The CUfunction in the current context, or NULL. */
void *call_function_of_stub(const Hook *hook, const void *stub);

#endif
