/* What an address means to the current context, and which allocations have been freed. Nothing here
 * needs the GIL, waits for the GPU or is forbidden during a capture. */
#ifndef CUDADBG_POINTERS_H
#define CUDADBG_POINTERS_H

#include "driver.h"

typedef enum {
    TARGET_UNKNOWN, /* the driver would not say */
    TARGET_NOT_CUDAS,
    TARGET_IN_REACH, /* on this GPU or a peer, pinned or managed */
    TARGET_OTHER_GPU,
} TargetKind;

typedef struct {
    TargetKind kind;
    int device;             /* for TARGET_OTHER_GPU */
    CUdeviceptr allocation; /* where it starts, or 0 */
} Target;

/* `context` is the current one. */
Target pointer_target(CUcontext context, CUdeviceptr address);

/* For an address that is TARGET_NOT_CUDAS: whether it is host memory that the GPU cannot reach. */
bool pointer_is_stranded_on_host(CUcontext context, CUdeviceptr address);

/* The newest frees are kept. Each has a number, counted from 0. */
enum { FREES_KEPT = 4096 };
void pointers_note_free(CUdeviceptr allocation);
unsigned long long pointers_free_count(void);
CUdeviceptr pointers_freed(unsigned long long number); /* 0 if it is no longer kept */

/* Frees may have gone unseen. */
void pointers_doubt(void);

#endif
