#include "contexts.h"

Status contexts_count(int *count)
{
    *count = 0;
    Status status = driver_open(false) ? CU(cuDeviceGetCount, count) : STATUS_OK;
    *count = status.code ? 0 : Py_MIN(*count, MAX_DEVICES);
    /* Any other error means that the driver never started, and so that there is no context. */
    return is_sticky(status.code) || status.code == CUDA_ERROR_OUT_OF_MEMORY ? status : STATUS_OK;
}

static bool comes_and_goes(int code)
{
    return code == CUDA_ERROR_NOT_INITIALIZED || code == CUDA_ERROR_DEINITIALIZED ||
           code == CUDA_ERROR_INVALID_CONTEXT || code == CUDA_ERROR_NOT_FOUND;
}

static int probe_once(int ordinal)
{
    size_t free_bytes = 0;
    ContextScope scope;
    Status status = device_enter(&scope, ordinal, NEED_STREAM);
    return device_leave(&scope, status.code ? status : device_probe(scope.device, &free_bytes))
        .code;
}

/* Whether calls that need no memory say that there is none. The context then failed for want of it,
 * as when a kernel's local memory could not be had, and gives that error to every call. */
static bool is_stuck_out_of_memory(int ordinal)
{
    size_t free_bytes = 0;
    size_t total_bytes = 0;
    bool capturing = false;
    ContextScope scope;
    Status status = device_enter(&scope, ordinal, 0);
    bool is_stuck =
        !status.code &&
        CU(cuMemGetInfo_v2, &free_bytes, &total_bytes).code == CUDA_ERROR_OUT_OF_MEMORY &&
        device_is_capturing(CU_STREAM_LEGACY, &capturing).code == CUDA_ERROR_OUT_OF_MEMORY;
    device_leave(&scope, status);
    return is_stuck;
}

/* Returns whether the context is dead, and sets the last error met. A code that is not known to be
 * sticky counts if it repeats, as a newer driver may have more of them. */
static bool is_dead(int ordinal, int *code)
{
    int first = *code = probe_once(ordinal);
    if (!first || is_sticky(first))
        return first != 0;
    *code = probe_once(ordinal);
    if (*code == first && first == CUDA_ERROR_OUT_OF_MEMORY)
        return is_stuck_out_of_memory(ordinal);
    return is_sticky(*code) || (*code == first && !comes_and_goes(first));
}

static void add(DeadContexts *dead, int ordinal, int code)
{
    dead->codes[ordinal] = code;
    dead->devices |= device_bit(ordinal);
}

GpuState contexts_probe(DeadContexts *dead)
{
    int count = 0;
    int code = contexts_count(&count).code;
    if (is_sticky(code))
        add(dead, 0, code);
    bool has_context = false;
    bool is_doubtful = false;
    for (int ordinal = 0; ordinal < count; ordinal++) {
        bool active = false;
        code = device_has_context(ordinal, &active).code;
        if (active ? is_dead(ordinal, &code) : is_sticky(code))
            add(dead, ordinal, code);
        has_context |= active;
        is_doubtful |= code != 0;
    }
    if (dead->devices)
        return GPU_DEAD;
    return has_context && !is_doubtful ? GPU_ALIVE : GPU_UNKNOWN;
}
