#include "surveys.h"
#include "gpu/wait.h"
#include "torch_abi.h"

enum { ELEMENTS_PER_THREAD = 64, MOST_BLOCKS = 256, NAP_NS = 50000 };

/* The surveys of one Device, in the order of their places. Never freed, as its Device is not. */
typedef struct Ring {
    Device *device;
    CUfunction kernel;
    CensusSlot *slots;
    CUdeviceptr slots_on_device;
    u64 next_place;
    Operand *oldest, *newest;
    struct Ring *next;
} Ring;

Lock trace_lock = LOCK_INITIALIZER;
atomic_int surveys_trouble;
static _Atomic(Ring *) rings;
static Lock making_ring = LOCK_INITIALIZER;

static Ring *ring_of(const Device *device)
{
    Ring *ring = rings;
    while (ring && ring->device != device)
        ring = ring->next;
    return ring;
}

static Status make_ring(Device *device)
{
    if (ring_of(device))
        return STATUS_OK;
    Ring made = {.device = device, .next = rings};
    void *pages = NULL;
    TRY(device_set_up(device, NEED_CHECKS));
    TRY(CU(cuModuleGetFunction, &made.kernel, device->checks_module, "cudadbg_survey"));
    TRY(device_pin(CENSUS_SLOTS * sizeof(CensusSlot), &pages, &made.slots_on_device));
    made.slots = pages;
    Ring *ring = malloc(sizeof *ring);
    if (!ring)
        return (Status){CUDA_ERROR_OUT_OF_MEMORY, "malloc"};
    *ring = made;
    rings = ring;
    return STATUS_OK;
}

static void collect_ring(Ring *ring)
{
    while (ring->oldest && ring->oldest->stage == LAUNCHED) {
        Operand *operand = ring->oldest;
        for (; operand->next_place < operand->end_place; operand->next_place++) {
            const CensusSlot *slot = &ring->slots[operand->next_place % CENSUS_SLOTS];
            if (__atomic_load_n(&slot->done, __ATOMIC_ACQUIRE) != operand->next_place + 1)
                return;
            for (int i = 0; i < CENSUS_COUNTS; i++)
                operand->census.counts[i] += slot->census.counts[i];
            for (int i = 0; i < CENSUS_PEAKS; i++)
                census_raise(&operand->census, i, slot->census.peaks[i]);
        }
        operand->stage = SURVEYED;
        ring->oldest = operand->next;
    }
}

void surveys_collect(void)
{
    for (Ring *ring = rings; ring; ring = ring->next)
        collect_ring(ring);
}

/* Gives up on those in this state whose places lie in the range. Call it with the lock. */
static void abandon(Ring *ring, unsigned stage, u64 start, u64 end)
{
    ring->newest = NULL;
    for (Operand **link = &ring->oldest, *operand; (operand = *link);) {
        if (operand->stage == stage && operand->end_place > start && operand->end_place <= end) {
            operand->stage = UNSURVEYED;
            *link = operand->next;
        } else {
            ring->newest = operand;
            link = &operand->next;
        }
    }
}

typedef struct {
    Ring *ring;
    u64 goal; /* every place before it is to be free */
} Awaited;

/* It asks the stream, since an event behind each survey would cost as much as the survey. */
static Status poll_oldest(void *subject)
{
    const Awaited *awaited = subject;
    Ring *ring = awaited->ring;
    lock_acquire(&trace_lock);
    collect_ring(ring);
    bool is_done = !ring->oldest || ring->oldest->next_place >= awaited->goal;
    bool is_launched = !is_done && ring->oldest->stage == LAUNCHED;
    CUstream stream = is_launched ? ring->oldest->stream : NULL;
    u64 end = is_launched ? ring->oldest->end_place : 0;
    lock_release(&trace_lock);
    const Status not_ready = {CUDA_ERROR_NOT_READY, "cuStreamQuery"};
    if (!is_launched)
        return is_done ? STATUS_OK : not_ready;

    bool is_capturing = false;
    bool was_reset = device_was_reset(ring->device);
    Status status = was_reset ? STATUS_OK : device_is_capturing(stream, &is_capturing);
    if (!status.code && !was_reset)
        status = is_capturing ? not_ready : CU(cuStreamQuery, stream);
    if (status.code == CUDA_ERROR_NOT_READY)
        return status;
    /* Whatever has not been written by now never will be. */
    lock_acquire(&trace_lock);
    collect_ring(ring);
    abandon(ring, LAUNCHED, 0, status.code ? UINT64_MAX : end);
    lock_release(&trace_lock);
    return status.code ? status : not_ready;
}

int surveys_wait(int64_t deadline_ns)
{
    int done = 1;
    for (Ring *ring = rings; ring && done == 1; ring = ring->next) {
        lock_acquire(&trace_lock);
        collect_ring(ring);
        Awaited awaited = {ring, ring->oldest ? ring->next_place : 0};
        lock_release(&trace_lock);
        if (awaited.goal)
            done = wait_until(ring->device->ordinal, poll_oldest, &awaited, deadline_ns);
    }
    return done;
}

static Status wait_for_room(Ring *ring)
{
    lock_acquire(&trace_lock);
    Awaited awaited = {ring, ring->next_place - CENSUS_SLOTS / 2};
    lock_release(&trace_lock);
    PyThreadState *held = PyGILState_Check() ? PyEval_SaveThread() : NULL;
    Status status;
    for (int polls = 0; (status = poll_oldest(&awaited)).code == CUDA_ERROR_NOT_READY; polls++) {
        if (polls > 1)
            system_sleep_ns(NAP_NS);
    }
    if (held)
        PyEval_RestoreThread(held);
    return status;
}

typedef struct {
    SurveyLaunch launch;
    Operand *operands[SURVEY_ARRAYS];
    unsigned count, blocks, threads;
} Batch;

static bool reserve(Ring *ring, Batch *batch, CUstream stream)
{
    lock_acquire(&trace_lock);
    u64 in_use = ring->oldest ? ring->next_place - ring->oldest->next_place : 0;
    bool has_room = in_use + batch->blocks <= CENSUS_SLOTS;
    batch->launch.first_place = ring->next_place;
    for (unsigned i = 0; has_room && i < batch->count; i++) {
        Operand *operand = batch->operands[i];
        operand->stage = RESERVED;
        operand->stream = stream;
        operand->next_place = ring->next_place;
        operand->end_place = ring->next_place += batch->launch.arrays[i].blocks;
        *(ring->oldest ? &ring->newest->next : &ring->oldest) = operand;
        ring->newest = operand;
    }
    lock_release(&trace_lock);
    return has_room;
}

static Status launch(Ring *ring, Batch *batch, CUstream stream)
{
    while (!reserve(ring, batch, stream))
        TRY(wait_for_room(ring));
    batch->launch.slots = ring->slots_on_device;
    Status status =
        device_launch(ring->kernel, batch->blocks, batch->threads, stream, &batch->launch);
    u64 first = batch->launch.first_place;
    lock_acquire(&trace_lock);
    if (status.code)
        abandon(ring, RESERVED, first, first + batch->blocks);
    for (unsigned i = 0; !status.code && i < batch->count; i++)
        batch->operands[i]->stage = LAUNCHED;
    lock_release(&trace_lock);
    batch->count = batch->blocks = batch->threads = 0;
    return status;
}

static u64 divide_up(u64 amount, u64 unit)
{
    return (amount + unit - 1) / unit;
}

/* Leaves out an array whose layout has too many axes. */
static void add_to_batch(Batch *batch, Operand *operand)
{
    const Dtype *dtype = operand->dtype;
    View view;
    view.start = operand->data;
    view.dtype = dtype;
    view.rank = operand->rank;
    u64 count = 1;
    for (int i = 0; i < operand->rank; i++) {
        view.shape[i] = operand->shape[i];
        view.strides[i] = operand->strides[i] * dtype->bytes;
        count *= (u64)operand->shape[i];
    }
    Layout layout;
    /* It cannot fail with so few axes, and so it needs no GIL. */
    if (view_to_layout(&view, false, &layout) < 0 || (!layout.dense && layout.rank > SURVEY_AXES))
        return;
    if (layout.dense) {
        layout.rank = 1;
        layout.axes[0].size = layout.count;
    }
    Surveyed *array = &batch->launch.arrays[batch->count];
    u64 threads = divide_up(layout.count, ELEMENTS_PER_THREAD);
    array->data = layout.data;
    array->count = layout.count;
    array->infinity =
        (i64)(~0ULL >> (65 - 8 * dtype->bytes) >> dtype->fraction_bits << dtype->fraction_bits);
    array->blocks = (unsigned)Py_MIN(divide_up(threads, BLOCK_THREADS), (u64)MOST_BLOCKS);
    array->bytes = (unsigned short)dtype->bytes;
    array->rank = (unsigned short)layout.rank;
    for (int i = 0; i < layout.rank; i++) {
        array->sizes[i] = layout.axes[i].size;
        array->strides[i] = (u64)(layout.axes[i].stride / dtype->bytes);
    }
    operand->repeats = count / layout.count;
    batch->operands[batch->count++] = operand;
    batch->blocks += array->blocks;
    threads = Py_MIN(divide_up(threads, WARP_THREADS) * WARP_THREADS, (u64)BLOCK_THREADS);
    batch->threads = Py_MAX(batch->threads, (unsigned)threads);
}

static bool can_survey(const Operand *operand)
{
    return operand->kind == OPERAND_ON_GPU && operand->data && operand->dtype->kind == KIND_FLOAT &&
           operand->device >= 0 && operand->device < MAX_DEVICES;
}

static Status survey_on(Device *device, Operands *operands, bool *is_capturing)
{
    CUstream stream = NULL;
    if (!abi_current_stream(device->ordinal, &stream))
        return (Status){CUDA_ERROR_INVALID_HANDLE, "aoti_torch_get_current_cuda_stream"};
    TRY(device_is_capturing(stream, is_capturing));
    if (*is_capturing)
        return STATUS_OK;
    if (!ring_of(device)) {
        lock_acquire(&making_ring);
        Status status = make_ring(device);
        lock_release(&making_ring);
        TRY(status);
    }
    Ring *ring = ring_of(device);
    Batch batch;
    batch.count = batch.blocks = batch.threads = 0;
    for (int i = 0; i < operands->count; i++) {
        Operand *operand = &operands->items[i];
        if (can_survey(operand) && operand->device == device->ordinal)
            add_to_batch(&batch, operand);
        if (batch.count == SURVEY_ARRAYS)
            TRY(launch(ring, &batch, stream));
    }
    return batch.count ? launch(ring, &batch, stream) : STATUS_OK;
}

bool surveys_start(Operands *operands)
{
    u64 devices_done = 0;
    bool is_capturing = false, was_muted = driver_is_muted;
    for (int i = 0; i < operands->count && !is_capturing; i++) {
        const Operand *operand = &operands->items[i];
        if (!can_survey(operand) || devices_done >> operand->device & 1)
            continue;
        devices_done |= 1ULL << operand->device;
        ContextScope scope;
        driver_is_muted = true;
        Status status = device_enter(&scope, operand->device, 0);
        if (!status.code)
            status = survey_on(scope.device, operands, &is_capturing);
        status = device_leave(&scope, status);
        driver_is_muted = was_muted;
        if (status.code && !is_sticky(status.code) && !surveys_trouble)
            surveys_trouble = status.code;
    }
    return !is_capturing;
}

void surveys_after_fork(void)
{
    rings = NULL;
    lock_reset(&trace_lock);
    lock_reset(&making_ring);
}
