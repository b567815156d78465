#include "device.h"
#include "os/system.h"

#include "kernels_ptx.h"

static _Atomic(Device *) devices[MAX_DEVICES];

/* One for each device, so that a hung GPU does not hold up the others. Zeroed is unlocked. */
static Lock setting_up[MAX_DEVICES];

Status device_has_context(int ordinal, bool *active)
{
    CUdevice handle = 0;
    unsigned flags = 0;
    int state = 0;
    TRY(CU(cuDeviceGet, &handle, ordinal));
    TRY(CU(cuDevicePrimaryCtxGetState, handle, &flags, &state));
    *active = state != 0;
    return STATUS_OK;
}

/* A context's handle survives a reset, but its id does not. Drivers before 12.0 have no ids. */
static Status read_context_id(CUcontext context, unsigned long long *id)
{
    *id = 0;
    return driver.cuCtxGetId ? CU(cuCtxGetId, context, id) : STATUS_OK;
}

static Status is_current_life(const Device *device, bool *current)
{
    unsigned long long id = 0;
    Status status = device ? read_context_id(device->context, &id) : STATUS_OK;
    *current = device && !status.code && id == device->context_id;
    bool was_reset =
        status.code == CUDA_ERROR_CONTEXT_IS_DESTROYED || status.code == CUDA_ERROR_INVALID_CONTEXT;
    return was_reset ? STATUS_OK : status;
}

bool device_was_reset(const Device *device)
{
    bool current = false;
    return !is_current_life(device, &current).code && !current;
}

static Status adopt_context(int ordinal)
{
    bool current = false;
    TRY(is_current_life(devices[ordinal], &current));
    if (current)
        return STATUS_OK;
    bool active = false;
    TRY(device_has_context(ordinal, &active));
    if (!active)
        return (Status){CUDA_ERROR_INVALID_CONTEXT, "cuDevicePrimaryCtxGetState"};

    CUdevice handle = 0;
    CUcontext context = NULL;
    unsigned long long id = 0;
    TRY(CU(cuDeviceGet, &handle, ordinal));
    TRY(CU(cuDevicePrimaryCtxRetain, &context, handle));
    TRY(read_context_id(context, &id));
    Device *device = calloc(1, sizeof *device);
    if (!device)
        return (Status){CUDA_ERROR_OUT_OF_MEMORY, "calloc"};
    device->ordinal = ordinal;
    device->context = context;
    device->context_id = id;
    devices[ordinal] = device;
    return STATUS_OK;
}

static Status find_device(int ordinal, Device **found)
{
    if (!driver_open(true))
        return (Status){CUDA_ERROR_NO_DEVICE, "dlopen"};
    if (ordinal < 0 || ordinal >= MAX_DEVICES)
        return (Status){CUDA_ERROR_INVALID_DEVICE, "cuDeviceGet"};
    bool current = false;
    *found = devices[ordinal];
    TRY(is_current_life(*found, &current));
    if (current)
        return STATUS_OK;
    lock_acquire(&setting_up[ordinal]);
    Status status = adopt_context(ordinal);
    *found = devices[ordinal];
    lock_release(&setting_up[ordinal]);
    return status;
}

Status device_pin(size_t bytes, void **pages, CUdeviceptr *on_device)
{
    *pages = system_map(bytes);
    if (!*pages)
        return (Status){CUDA_ERROR_OUT_OF_MEMORY, "mmap"};
    Status status = CU(cuMemHostRegister_v2, *pages, bytes,
                       CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
    if (status.code) {
        system_unmap(*pages, bytes);
        return status;
    }
    return CU(cuMemHostGetDevicePointer_v2, on_device, *pages, 0);
}

static Status pin_memory(Device *device)
{
    void *pages = NULL;
    TRY(device_pin(sizeof(Pinned), &pages, &device->pinned_on_device));
    device->pinned = pages;
    return STATUS_OK;
}

static Status find_kernel(CUmodule *module, const char *ptx, const char *name, CUfunction *kernel)
{
    if (!*module) {
        CUmodule loaded = NULL;
        TRY(CU(cuModuleLoadData, &loaded, ptx));
        *module = loaded;
    }
    return CU(cuModuleGetFunction, kernel, *module, name);
}

static Status load_checks(Device *device)
{
    static const char *const names[ELEMENT_WIDTHS] = {"cudadbg_check_8", "cudadbg_check_16",
                                                      "cudadbg_check_32", "cudadbg_check_64"};
    for (int i = 0; i < ELEMENT_WIDTHS; i++)
        TRY(find_kernel(&device->checks_module, kernels_ptx, names[i], &device->check[i]));
    CUdevice handle = 0;
    TRY(CU(cuDeviceGet, &handle, device->ordinal));
    return CU(cuDeviceGetAttribute, &device->multiprocessors,
              CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, handle);
}

static Status load_small_kernels(Device *device)
{
    TRY(find_kernel(&device->small_module, small_kernels_ptx, "cudadbg_spin", &device->spin));
    return find_kernel(&device->small_module, small_kernels_ptx, "cudadbg_mark", &device->mark);
}

static Status create_stream(Device *device)
{
    return CU(cuStreamCreate, &device->stream, CU_STREAM_NON_BLOCKING);
}

static Status set_up_parts(Device *device, int needs)
{
    static const struct {
        int need;
        Status (*set_up)(Device *);
    } parts[] = {{NEED_STREAM, create_stream},
                 {NEED_PINNED, pin_memory},
                 {NEED_CHECKS, load_checks},
                 {NEED_SMALL_KERNELS, load_small_kernels}};
    for (size_t i = 0; i < sizeof parts / sizeof *parts; i++) {
        if (needs & ~device->parts & parts[i].need) {
            TRY(parts[i].set_up(device));
            device->parts |= parts[i].need;
        }
    }
    return STATUS_OK;
}

Status device_set_up(Device *device, int needs)
{
    if (!(needs & ~device->parts))
        return STATUS_OK;
    lock_acquire(&setting_up[device->ordinal]);
    Status status = set_up_parts(device, needs);
    lock_release(&setting_up[device->ordinal]);
    return status;
}

bool driver_loads_during_capture(void)
{
    int version = 0;
    return !CU(cuDriverGetVersion, &version).code && version >= 12030;
}

int device_current(void)
{
    CUcontext context = NULL;
    if (!driver_open(false) || CU(cuCtxGetCurrent, &context).code)
        return -1;
    for (int ordinal = 0; context && ordinal < MAX_DEVICES; ordinal++) {
        if (devices[ordinal] && devices[ordinal]->context == context)
            return ordinal;
    }
    return -1;
}

bool is_marker_kernel(CUfunction kernel)
{
    for (int ordinal = 0; ordinal < MAX_DEVICES; ordinal++) {
        const Device *device = devices[ordinal];
        if (device && device->parts & NEED_SMALL_KERNELS && device->mark == kernel)
            return true;
    }
    return false;
}

Status device_enter(ContextScope *scope, int ordinal, int needs)
{
    *scope = (ContextScope){.mode = CU_STREAM_CAPTURE_MODE_RELAXED};
    TRY(find_device(ordinal, &scope->device));
    Device *device = scope->device;

    CUcontext current = NULL;
    TRY(CU(cuCtxGetCurrent, &current));
    if (current != device->context) {
        TRY(CU(cuCtxPushCurrent_v2, device->context));
        scope->pushed = true;
    }
    TRY(CU(cuThreadExchangeStreamCaptureMode, &scope->mode));
    scope->relaxed = true;
    return device_set_up(device, needs);
}

Status device_leave(ContextScope *scope, Status outcome)
{
    if (scope->relaxed)
        outcome =
            first_failure(outcome, CU_RESTORE(cuThreadExchangeStreamCaptureMode, &scope->mode));
    if (scope->pushed) {
        CUcontext popped = NULL;
        outcome = first_failure(outcome, CU_RESTORE(cuCtxPopCurrent_v2, &popped));
    }
    return outcome;
}

/* Both calls are reported to give a sticky error back, and neither waits or touches a capture. */
Status device_probe(const Device *device, size_t *free_bytes)
{
    size_t total_bytes = 0;
    Status status = CU(cuStreamQuery, device->stream);
    if (status.code && status.code != CUDA_ERROR_NOT_READY)
        return status;
    return CU(cuMemGetInfo_v2, free_bytes, &total_bytes);
}

Status device_synchronize(void)
{
    return CU_UNLESS(driver_muted_error(), cuCtxSynchronize, ());
}

Status device_is_capturing(CUstream stream, bool *capturing)
{
    CUstreamCaptureStatus state = CU_STREAM_CAPTURE_STATUS_NONE;
    Status status = CU(cuStreamIsCapturing, stream, &state);
    /* IMPLICIT: this is the legacy stream, and using it would spoil another stream's capture. */
    bool implicit = status.code == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
    *capturing = implicit || state != CU_STREAM_CAPTURE_STATUS_NONE;
    return implicit ? STATUS_OK : status;
}

Status device_launch(CUfunction kernel, unsigned blocks, unsigned threads, CUstream stream,
                     void *parameter)
{
    return CU(cuLaunchKernel, kernel, blocks, 1, 1, threads, 1, 1, 0, stream, &parameter, NULL);
}

void device_after_fork(void)
{
    for (int i = 0; i < MAX_DEVICES; i++) {
        devices[i] = NULL;
        lock_reset(&setting_up[i]);
    }
}
