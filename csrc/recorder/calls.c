#include "launches.h"

#include "calls.h"
#include "gpu/pointers.h"
#include "graph_calls.h"
#include "lookups.h"
#include "plans.h"
#include "redirect.h"
#include "unseen.h"

/* A non-blocking communicator gives this until NCCL's own thread has queued the work. */
enum { NCCL_IN_PROGRESS = 7 };

static _Thread_local struct {
    /* Libraries call one another, and only the outermost call is the program's own. */
    bool inside;
    bool awaits_nccl;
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

/* For work whose stream cannot be told. The report will name its library. */
static CUstream pass_unseen(const Hook *hook)
{
    unseen_add_owner((void *)hook->target);
    return NULL;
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
    } else if (symbol->stream_word == STREAM_OF_PLAN) {
        if (!plans_find_stream((int)first, (void *)&stream))
            return pass_unseen(hook);
    } else if (symbol->stream_word == STREAM_IN_LIST) {
        /* cuSPARSELt's last two arguments are its streams and their number. */
        const CUstream *streams = (const CUstream *)arguments->words[9];
        int count = streams ? (int)arguments->words[10] : 0;
        if (count > 1)
            return pass_unseen(hook);
        stream = count == 1 ? streams[0] : NULL;
    } else if (symbol->stream_word != STREAM_IS_DEFAULT) {
        stream = (CUstream)arguments->words[symbol->stream_word];
    }
    return or_default(stream, hook->per_thread);
}

void *call_function_of_stub(const Hook *hook, const void *stub)
{
    /* A runtime call that fails sets the program's own "last error", so that is put back. */
    if (!hook->get_function || !hook->peek_error || !hook->take_error || hook->peek_error())
        return NULL;
    void *function = NULL;
    if (driver_note(hook->get_function((void *)&function, stub)) == 0)
        return function;
    hook->take_error();
    return NULL;
}

static const KernelName *ask_name(const Hook *hook, void *kernel)
{
    const char *name = NULL;
    if (hook->symbol->kernel == KERNEL_HOST_STUB) {
        void *function = call_function_of_stub(hook, kernel);
        bool is_named = function && !CU(cuFuncGetName, &name, function).code;
        return kernel_names_add(kernel, is_named ? name : NULL, false);
    }
    /* The handle may be of either kind. The likelier goes first, as the driver logs a failure. */
    bool is_from_runtime = strncmp(hook->name, "__cuda", 6) == 0;
    if (!is_from_runtime && !CU(cuFuncGetName, &name, kernel).code)
        return kernel_names_add(kernel, name, false);
    if (!CU(cuKernelGetName, &name, kernel).code)
        return kernel_names_add(kernel, name, true);
    bool is_named = is_from_runtime && !CU(cuFuncGetName, &name, kernel).code;
    return kernel_names_add(kernel, is_named ? name : NULL, false);
}

static const KernelName *name_of_kernel(const Hook *hook, const Arguments *arguments)
{
    void *kernel = call_kernel(hook, arguments);
    const KernelName *name = NULL;
    if (kernel && !kernel_names_find(kernel, &name))
        name = ask_name(hook, kernel);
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
    return role != ROLE_LIBRARY && role != ROLE_COLLECTIVE;
}

/* A marker that was written now could land before the collective, so it waits as a group's does. */
static void await_nccl(void)
{
    if (!thread.awaits_nccl)
        group_start();
    thread.awaits_nccl = true;
}

static void stop_awaiting_nccl(void)
{
    if (thread.awaits_nccl)
        group_end();
    thread.awaits_nccl = false;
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
    if (result && !(hook->symbol->role == ROLE_COLLECTIVE && result == NCCL_IN_PROGRESS))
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
    /* The program may have asked for NCCL's progress on another thread. */
    if (role != ROLE_COLLECTIVE)
        stop_awaiting_nccl();
    if (role == ROLE_WAIT || role == ROLE_WAIT_FOR_ALL) {
        Wait wait;
        wait_begin(&wait, context, stream);
        int result = forward_and_note(hook, arguments);
        wait_end(&wait, hook->name, result);
        return result;
    }
    redirect_look_for_unseen();
    const KernelName *kernel = role == ROLE_KERNEL ? name_of_kernel(hook, arguments) : NULL;
    const char *name = role != ROLE_KERNEL ? hook->name : kernel ? kernel->text : NULL;
    const LaunchCall call = {role, context, stream, hook, arguments, kernel};
    Launch launch;
    launch_begin(&launch, &call);
    int result = forward_and_note(hook, arguments);
    bool is_in_progress = role == ROLE_COLLECTIVE && result == NCCL_IN_PROGRESS;
    if (is_in_progress)
        await_nccl();
    int code = returns_cuda_codes(role) ? result : CUDA_ERROR_UNKNOWN;
    launch_end(&launch, name, !result || is_in_progress ? 0 : code);
    return result;
}

/* For a call that queues no work, but changes what later calls mean. */
static void note_result(const Hook *hook, const Arguments *arguments, int result)
{
    Role role = hook->symbol->role;
    const uintptr_t *words = arguments->words;
    if (role == ROLE_LAST_ERROR && is_sticky(driver_note(result)))
        note_refusal(hook->name);
    if (role == ROLE_GROUP_END && result == NCCL_IN_PROGRESS)
        await_nccl();
    if (role == ROLE_GROUP_END)
        group_end();
    if (role == ROLE_NCCL_PROGRESS && !result && *(const int *)words[1] != NCCL_IN_PROGRESS)
        stop_awaiting_nccl();
    if (role == ROLE_NEW_PLAN && !result)
        plans_set_stream(*(const int *)words[0], NULL);
    if (role == ROLE_PLAN_STREAM && !result)
        plans_set_stream((int)words[0], (void *)words[1]);
    if (role == ROLE_UNLOAD)
        kernel_names_doubt();
    /* A free waits for the GPU, so one that succeeds came before any launch that has faulted. */
    if (role == ROLE_FREE && !result && words[0])
        pointers_note_free(words[0]);
}

static int record(const Hook *hook, const Arguments *arguments)
{
    Role role = hook->symbol->role;
    if (role < ROLE_GROUP_START)
        return record_work(hook, arguments);
    if (role == ROLE_GRAPH_CALL)
        return graph_call_record(hook, arguments);
    if (role == ROLE_GROUP_START)
        group_start();
    int result = call_forward(hook, arguments);
    note_result(hook, arguments, result);
    return result;
}

int call_and_record(const Hook *hook, const Arguments *arguments)
{
    if (hook->symbol->role == ROLE_LOOKUP)
        return lookups_get_proc_address(hook, arguments);
    if (thread.inside)
        return call_forward(hook, arguments);
    thread.inside = driver_is_muted = true;
    int result = record(hook, arguments);
    thread.inside = driver_is_muted = false;
    return result;
}
