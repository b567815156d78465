/* Whether each GPU's context is dead, for Python and for the signal handler's probe thread.
 * Nothing here needs the GIL, waits for queued work, or starts the driver. */
#ifndef CUDADBG_CONTEXTS_H
#define CUDADBG_CONTEXTS_H

#include "device.h"

/* Bit n stands for cuda:n. */
typedef u64 DeviceSet;

static inline DeviceSet device_bit(int ordinal)
{
    return (DeviceSet)1 << ordinal;
}

typedef enum { GPU_UNKNOWN, GPU_ALIVE, GPU_DEAD } GpuState;

/* Filled in as the probe goes, since one stuck GPU must not hide the death of another. */
typedef struct {
    _Atomic DeviceSet devices;
    atomic_int codes[MAX_DEVICES]; /* the error that each of them keeps returning */
} DeadContexts;

/* Counts the GPUs. A driver that the program has not started shows none. */
Status contexts_count(int *count);

/* Probes every context that exists. The state is GPU_UNKNOWN if none does, or if one failed in a
 * way that may pass. */
GpuState contexts_probe(DeadContexts *dead);

#endif
