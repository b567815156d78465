#include "pointers.h"
#include "os/memory.h"

enum { KNOWN_RANGES = 4096, GPU_PAGE_BITS = 21 };

/* An allocation that a context can reach. It saves a driver call for each pointer of each launch.
 * A stale one can only hide a stray pointer, and never makes one up. */
typedef struct {
    _Atomic(CUcontext) context;
    _Atomic CUdeviceptr start, end;
    _Atomic unsigned long long epoch;
} KnownRange;

static KnownRange known[KNOWN_RANGES];
static _Atomic unsigned long long epoch, free_count;

static struct {
    _Atomic CUdeviceptr allocation;
    _Atomic unsigned long long count; /* once this one was counted */
} frees[FREES_KEPT];

static Target ask_driver(CUdeviceptr address, size_t *bytes)
{
    unsigned type = 0;
    unsigned is_managed = 0;
    CUdeviceptr from_here = 0;
    Target target = {0};
    /* This form succeeds for an address that is not CUDA's, so the driver logs no failure. */
    CUpointer_attribute names[] = {
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE,      CU_POINTER_ATTRIBUTE_IS_MANAGED,
        CU_POINTER_ATTRIBUTE_DEVICE_POINTER,   CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE};
    void *values[] = {&type, &is_managed, &from_here, &target.device, &target.allocation, bytes};
    if (CU(cuPointerGetAttributes, sizeof names / sizeof *names, names, values, address).code)
        return (Target){TARGET_UNKNOWN};
    if (!type)
        return (Target){.kind = TARGET_NOT_CUDAS};
    target.kind = TARGET_IN_REACH;
    if (type == CU_MEMORYTYPE_DEVICE && !is_managed && !from_here) {
        CUdevice here = 0;
        bool is_elsewhere =
            !CU(cuCtxGetDevice, &here).code && target.device >= 0 && target.device != here;
        target.kind = is_elsewhere ? TARGET_OTHER_GPU : TARGET_UNKNOWN;
    }
    return target;
}

Target pointer_target(CUcontext context, CUdeviceptr address)
{
    KnownRange *range = &known[(address >> GPU_PAGE_BITS) % KNOWN_RANGES];
    unsigned long long now = epoch;
    CUdeviceptr start = range->start;
    /* The start is read twice, so that no answer is put together from two ranges. */
    if (range->epoch == now && range->context == context && start && start <= address &&
        address < range->end && range->start == start)
        return (Target){.kind = TARGET_IN_REACH, .allocation = start};
    size_t bytes = 0;
    Target target = ask_driver(address, &bytes);
    if (target.kind == TARGET_IN_REACH) {
        range->start = 0;
        range->context = context;
        range->end = target.allocation + bytes;
        range->epoch = now;
        range->start = target.allocation;
    }
    return target;
}

bool pointer_is_stranded_on_host(CUcontext context, CUdeviceptr address)
{
    CUdevice here = 0;
    int reaches_any_page = 0;
    if (CU(cuCtxGetDevice, &here).code ||
        CU(cuDeviceGetAttribute, &reaches_any_page, CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS,
           here)
            .code ||
        reaches_any_page)
        return false;
    /* A pointer just past the end of an allocation is a bound, whatever lies there. */
    return memory_is_readable(address) &&
           pointer_target(context, address - 1).kind == TARGET_NOT_CUDAS;
}

void pointers_note_free(CUdeviceptr allocation)
{
    pointers_doubt();
    unsigned long long number = free_count++;
    frees[number % FREES_KEPT].count = 0;
    frees[number % FREES_KEPT].allocation = allocation;
    frees[number % FREES_KEPT].count = number + 1;
}

unsigned long long pointers_free_count(void)
{
    return free_count;
}

CUdeviceptr pointers_freed(unsigned long long number)
{
    CUdeviceptr allocation = frees[number % FREES_KEPT].allocation;
    return frees[number % FREES_KEPT].count == number + 1 ? allocation : 0;
}

void pointers_doubt(void)
{
    epoch++;
}
