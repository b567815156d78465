#include "launches.h"

#include "calls.h"
#include "graph_calls.h"
#include "kernel_names.h"

static _Thread_local struct {
    /* Libraries call one another, and only the outermost call is the program's own. */
    bool inside;
    Launch announced;
} thread;

int call_forward(const Hook *hook, const Arguments *arguments)
{
#define WORD(i) arguments->words[i]
#define FLOAT(i) arguments->floats[i]
    return hook->target(EACH_WORD(WORD), EACH_FLOAT(FLOAT));
}

static CUstream or_default(CUstream stream, bool per_thread)
{
    return stream ? stream : per_thread ? CU_STREAM_PER_THREAD : CU_STREAM_LEGACY;
}

CUstream call_stream(const Hook *hook, const Arguments *arguments)
{
    const Symbol *symbol = hook->symbol;
    uintptr_t first = arguments->words[0];
    CUstream stream = NULL;
    if (symbol->stream_getter) {
        if (!first || !hook->get_stream || hook->get_stream(first, (void *)&stream) != 0)
            return NULL;
    } else if (symbol->stream_word == STREAM_IN_CONFIG) {
        /* The runtime's cudaLaunchConfig_t has its stream at the same offset as the driver's. */
        if (!first)
            return NULL;
        stream = ((const CUlaunchConfig *)first)->hStream;
    } else if (symbol->role != ROLE_WAIT_FOR_ALL) {
        stream = (CUstream)arguments->words[symbol->stream_word];
    }
    return or_default(stream, hook->per_thread);
}

static const char *ask_name(const Hook *hook, void *kernel)
{
    const char *name = NULL;
    if (hook->symbol->kernel == KERNEL_HOST_STUB) {
        /* A runtime call that fails sets the program's own "last error", so that is put back. */
        if (!hook->get_function || !hook->peek_error || !hook->take_error || hook->peek_error())
            return NULL;
        void *function = NULL;
        if (driver_note(hook->get_function((void *)&function, kernel)) != 0) {
            hook->take_error();
            return NULL;
        }
        return CU(cuFuncGetName, &name, function).code ? NULL : name;
    }
    /* The handle may be of either kind. */
    if (CU(cuKernelGetName, &name, kernel).code && CU(cuFuncGetName, &name, kernel).code)
        return NULL;
    return name;
}

static const char *name_of(const Hook *hook, const Arguments *arguments)
{
    if (hook->symbol->kernel == KERNEL_UNNAMED)
        return hook->name;
    void *kernel = (void *)arguments->words[hook->symbol->stream_word == STREAM_IN_CONFIG];
    const char *name = NULL;
    if (kernel && !kernel_names_find(kernel, &name))
        name = kernel_names_add(kernel, ask_name(hook, kernel));
    return name;
}

static CUcontext current_context(void)
{
    CUcontext context = NULL;
    return driver_open(false) && !CU(cuCtxGetCurrent, &context).code ? context : NULL;
}

/* The runtime binds a thread to its device's context only inside the thread's first real call.
 * Do the same a moment sooner, so that this launch is marked too. */
static CUcontext bind_context(const Hook *hook)
{
    int ordinal = 0;
    int count = 0;
    if (!hook->get_device || !driver_open(false) || CU(cuDeviceGetCount, &count).code ||
        hook->get_device(&ordinal) != 0)
        return NULL;
    ContextScope scope;
    if (device_leave(&scope, device_enter(&scope, ordinal, 0)).code)
        return NULL;
    return CU(cuCtxSetCurrent, scope.device->context).code ? NULL : scope.device->context;
}

/* A library's status codes are not CUDA's. */
static bool returns_cuda_codes(Role role)
{
    return role != ROLE_LIBRARY && role != ROLE_COLLECTIVE && role != ROLE_GROUP_START &&
           role != ROLE_GROUP_END;
}

static int forward_and_note(const Hook *hook, const Arguments *arguments)
{
    int result = call_forward(hook, arguments);
    return returns_cuda_codes(hook->symbol->role) ? driver_note(result) : result;
}

/* With no driver call of our own, since the context is dead unless a kernel is accepted. */
static int forward_after_fault(const Hook *hook, const Arguments *arguments)
{
    int result = call_forward(hook, arguments);
    if (result)
        note_refusal(hook->name);
    else if (hook->symbol->role == ROLE_KERNEL || hook->symbol->role == ROLE_GRAPH)
        resume_recording();
    return result;
}

static int record_work(const Hook *hook, const Arguments *arguments)
{
    if (sticky_error_seen)
        return forward_after_fault(hook, arguments);
    CUcontext context = current_context();
    context = context ? context : bind_context(hook);
    CUstream stream = context ? call_stream(hook, arguments) : NULL;
    if (!stream)
        return forward_and_note(hook, arguments);

    Role role = hook->symbol->role;
    if (role == ROLE_WAIT || role == ROLE_WAIT_FOR_ALL) {
        Wait wait;
        wait_begin(&wait, context, stream);
        int result = forward_and_note(hook, arguments);
        wait_end(&wait, hook->name, result);
        return result;
    }
    const char *name = name_of(hook, arguments);
    const LaunchCall call = {role, context, stream, hook, arguments};
    Launch launch;
    launch_begin(&launch, &call);
    int result = forward_and_note(hook, arguments);
    launch_end(&launch, name, returns_cuda_codes(role) || !result ? result : CUDA_ERROR_UNKNOWN);
    return result;
}

static int record(const Hook *hook, const Arguments *arguments)
{
    Role role = hook->symbol->role;
    if (role < ROLE_GROUP_START)
        return record_work(hook, arguments);
    if (role == ROLE_GROUP_START)
        group_start();
    if (role == ROLE_GRAPH_CALL)
        return graph_call_record(hook, arguments);
    int result = forward_and_note(hook, arguments);
    if (role == ROLE_LAST_ERROR && is_sticky(result))
        note_refusal(hook->name);
    if (role == ROLE_GROUP_END)
        group_end();
    return result;
}

int call_and_record(const Hook *hook, const Arguments *arguments)
{
    if (thread.inside)
        return call_forward(hook, arguments);
    thread.inside = driver_is_muted = true;
    if (thread.announced.entry.markers)
        launch_abandon(&thread.announced);
    int result = record(hook, arguments);
    thread.inside = driver_is_muted = false;
    return result;
}

void announced_begin(uintptr_t stream)
{
    launch_abandon(&thread.announced);
    driver_is_muted = true;
    CUcontext context = current_context();
    const LaunchCall call = {ROLE_KERNEL, context, or_default((CUstream)stream, false), NULL, NULL};
    if (context)
        launch_begin(&thread.announced, &call);
    driver_is_muted = false;
}

void announced_end(const char *name)
{
    /* Keyed by the text, as a handle is reused once its module has been unloaded. */
    uintptr_t hash = 0;
    for (const char *letter = name; *letter; letter++)
        hash = (hash ^ (unsigned char)*letter) * 0x100000001B3ULL;
    const char *lasting = NULL;
    if (!kernel_names_find((const void *)hash, &lasting))
        lasting = kernel_names_add((const void *)hash, name);
    if (sticky_error_seen && !thread.announced.entry.markers)
        resume_recording(); /* Triton announces the end only of a launch that was accepted */
    driver_is_muted = true;
    launch_end(&thread.announced, lasting, 0);
    driver_is_muted = false;
}
