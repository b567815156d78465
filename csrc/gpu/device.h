/* What cudadbg keeps for each GPU. Nothing here needs the GIL, and any of it can block. */
#ifndef CUDADBG_DEVICE_H
#define CUDADBG_DEVICE_H

#include "driver.h"
#include "kernels/parameters.h"

#include <stdatomic.h>

enum { MAX_DEVICES = 64, MARKER_SLOTS = 1024, ELEMENT_WIDTHS = 4 };

/* Host memory that the GPU writes to. It is our own mapping and is never unmapped, because it is
 * read after the context has died. */
typedef struct {
    Verdict verdicts[VERDICT_SLOTS];
    u64 replay_failed; /* set by any check in a graph, so that the host need not read them all */
    unsigned markers[MARKER_SLOTS];
} Pinned;

/* Parts are set up on first need: a probe must not load a module, which can wait for the GPU. */
enum { NEED_STREAM = 1, NEED_PINNED = 2, NEED_CHECKS = 4, NEED_SMALL_KERNELS = 8 };

/* One life of a device's primary context. Never freed: after a reset a new one takes over. */
typedef struct {
    int ordinal;
    CUcontext context;
    unsigned long long context_id;
    atomic_int parts;

    CUstream stream; /* private and non-blocking */

    Pinned *pinned;
    CUdeviceptr pinned_on_device;

    CUmodule checks_module, small_module;
    CUfunction check[ELEMENT_WIDTHS]; /* by log2 of the element's size */
    CUfunction spin, mark;
    int multiprocessors;
} Device;

/* While a ContextScope lasts, the device's context is current and this thread's capture mode is
 * relaxed, so that our queries cannot spoil a graph capture on another stream. */
typedef struct {
    Device *device;
    bool pushed, relaxed;
    CUstreamCaptureMode mode;
} ContextScope;

/* Never creates a context: without one it fails with INVALID_CONTEXT. Whatever it returns, pass
 * that on to device_leave, which returns the first failure. */
Status device_enter(ContextScope *scope, int ordinal, int needs);
Status device_leave(ContextScope *scope, Status outcome);

Status device_has_context(int ordinal, bool *active);
bool device_was_reset(const Device *device);

/* The ordinal of this thread's context, if that has been entered before, or else -1. */
int device_current(void);

/* Whether this is the marker kernel of any device. It makes no driver call. */
bool is_marker_kernel(CUfunction kernel);

/* Before 12.3, loading a module fails during a graph capture, and spoils it. */
bool driver_loads_during_capture(void);

/* The following need the context to be current. */
Status device_set_up(Device *device, int needs);
Status device_probe(const Device *device, size_t *free_bytes);         /* needs NEED_STREAM */
Status device_pin(size_t bytes, void **pages, CUdeviceptr *on_device); /* zeroed, and never freed */
Status device_synchronize(void);
Status device_is_capturing(CUstream stream, bool *capturing);
Status device_launch(CUfunction kernel, unsigned blocks, unsigned threads, CUstream stream,
                     void *parameter);

static inline CUdeviceptr device_address(const Device *device, const void *in_pinned)
{
    return device->pinned_on_device + ((uintptr_t)in_pinned - (uintptr_t)device->pinned);
}

/* The kernels, as text. */
extern const char kernels_ptx[], small_kernels_ptx[];

void device_after_fork(void);

#endif
