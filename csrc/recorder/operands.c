#include "operands.h"
#include "gpu/pointers.h"
#include "os/libraries.h"

enum { MOST_PARAMETERS = 255, MOST_CUDNN_POINTERS = 64 };

/* How much a word's place says about it. */
typedef enum {
    WORD_IS_POINTER,  /* by its type */
    WORD_IS_IN_ARRAY, /* of pointers */
    WORD_IS_UNTYPED,  /* a whole parameter, whose type is not known */
    WORD_IS_IN_VALUE, /* a struct or a number */
} WordKind;

typedef struct Visitor {
    void (*visit)(struct Visitor *, CUdeviceptr word, WordKind kind, int argument);
    const LaunchCall *call;
    bool wants_every_word; /* or only whole parameters that may be pointers */
    bool trusts_structs;
    Stray *strays;
    Addresses *addresses;
    size_t count, capacity;
} Visitor;

/* A kernel, as the driver can be asked about it. */
typedef struct {
    void *handle; /* NULL if it cannot */
    bool is_library_kernel;
} Function;

/* The arguments come one by one, or packed into one buffer. */
typedef struct {
    void *const *each;
    const char *buffer;
    size_t buffer_bytes;
} Values;

static bool is_driver_call(const Hook *hook)
{
    return strncmp(hook->name, "cuLaunch", strlen("cuLaunch")) == 0;
}

static Values values_of(const LaunchCall *call)
{
    enum { AFTER_CONFIG = 2, OF_RUNTIME = 5, OF_DRIVER = 9 };
    const Hook *hook = call->hook;
    bool is_driver = is_driver_call(hook);
    int word = is_driver ? OF_DRIVER : OF_RUNTIME;
    word = hook->symbol->stream_word == STREAM_IN_CONFIG ? AFTER_CONFIG : word;
    Values values = {.each = (void *const *)call->arguments->words[word]};
    if (values.each || !is_driver || strstr(hook->name, "Cooperative"))
        return values;
    for (void *const *extra = (void *const *)call->arguments->words[word + 1]; extra; extra += 2) {
        if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER)
            values.buffer = extra[1];
        else if (extra[0] == CU_LAUNCH_PARAM_BUFFER_SIZE && extra[1])
            values.buffer_bytes = *(const size_t *)extra[1];
        else
            break;
    }
    return values;
}

static Function function_of(const LaunchCall *call)
{
    void *kernel = call_kernel(call->hook, call->arguments);
    if (call->hook->symbol->kernel == KERNEL_HOST_STUB)
        return (Function){call_function_of_stub(call->hook, kernel), false};
    const KernelFacts *facts = kernel_names_facts(kernel);
    return facts ? (Function){kernel, facts->is_library_kernel} : (Function){0};
}

/* A module can be unloaded unseen, and its handles used again. Going by another kernel's types
 * would read past the end of this one's arguments. */
static bool still_has_name(const Function *function, const KernelName *known)
{
    const char *name = NULL;
    if (!function->handle)
        return false;
    Status status = function->is_library_kernel ? CU(cuKernelGetName, &name, function->handle)
                                                : CU(cuFuncGetName, &name, function->handle);
    if (!status.code && name && strncmp(name, known->text, MAX_NAME_BYTES) == 0)
        return true;
    kernel_names_doubt();
    return false;
}

static bool measure(const Function *function, int index, size_t *offset, size_t *bytes)
{
    if (!function->handle)
        return false;
    return !(function->is_library_kernel
                 ? CU(cuKernelGetParamInfo, function->handle, (size_t)index, offset, bytes)
                 : CU(cuFuncGetParamInfo, function->handle, (size_t)index, offset, bytes))
                .code;
}

/* The driver tells a count only by refusing an index, which it logs, so it is asked once. */
static int count_parameters(const LaunchCall *call, const Function *function)
{
    if (call->kernel->types.count >= 0)
        return call->kernel->types.count;
    KernelFacts *facts = kernel_names_facts(call_kernel(call->hook, call->arguments));
    int count = facts ? facts->parameter_count : 0;
    if (count < 0) {
        size_t offset = 0;
        size_t bytes = 0;
        for (count = 0; count < MOST_PARAMETERS && measure(function, count, &offset, &bytes);)
            count++;
        facts->parameter_count = count;
    }
    return count;
}

static WordKind kind_of(const ParameterTypes *types, int index)
{
    uint64_t bit = index < TYPED_PARAMETERS ? 1ULL << index : 0;
    if (types->pointers & bit)
        return WORD_IS_POINTER;
    if (types->pointer_arrays & bit)
        return WORD_IS_IN_ARRAY;
    return types->is_untyped ? WORD_IS_UNTYPED : WORD_IS_IN_VALUE;
}

static void visit_parameter(Visitor *visitor, const Function *function, const Values *values,
                            int index)
{
    WordKind kind = kind_of(&visitor->call->kernel->types, index);
    if (!visitor->wants_every_word && kind != WORD_IS_POINTER && kind != WORD_IS_UNTYPED)
        return;
    size_t offset = 0;
    size_t bytes = sizeof(CUdeviceptr);
    if ((kind != WORD_IS_POINTER || !values->each) && !measure(function, index, &offset, &bytes))
        return;
    const char *value = values->each ? values->each[index] : NULL;
    if (values->buffer && offset + bytes <= values->buffer_bytes)
        value = values->buffer + offset;
    if (!value)
        return;
    if (kind == WORD_IS_UNTYPED && bytes != sizeof(CUdeviceptr)) {
        if (!visitor->wants_every_word)
            return;
        kind = WORD_IS_IN_VALUE;
    }
    for (size_t at = 0; at + sizeof(CUdeviceptr) <= bytes; at += sizeof(CUdeviceptr)) {
        CUdeviceptr word = 0;
        memcpy(&word, value + at, sizeof word);
        visitor->visit(visitor, word, kind, index + 1);
    }
}

static void visit_kernel(Visitor *visitor)
{
    const LaunchCall *call = visitor->call;
    Values values = values_of(call);
    if (!values.each && !values.buffer)
        return;
    /* The runtime's kernels last as long as their library, and their pointers need no sizes. */
    Function function = {0};
    if (visitor->wants_every_word || call->kernel->types.is_untyped || is_driver_call(call->hook)) {
        function = function_of(call);
        if (!still_has_name(&function, call->kernel))
            return;
    }
    int count = Py_MIN(count_parameters(call, &function), MOST_PARAMETERS);
    for (int index = 0; index < count; index++)
        visit_parameter(visitor, &function, &values, index);
}

/* cudnnBackendExecute(handle, plan, pack) has its tensors' addresses in the pack. */
static void visit_cudnn_pack(Visitor *visitor)
{
    enum { DATA_POINTERS = 1001, TYPE_POINTER = 6 };
    const Hook *hook = visitor->call->hook;
    int (*get)(uintptr_t, int, int, int64_t, int64_t *, CUdeviceptr *) =
        (__typeof__(get))library_symbol_beside((void *)hook->target, "cudnnBackendGetAttribute");
    libraries_clear_error();
    uintptr_t pack = visitor->call->arguments->words[2];
    CUdeviceptr pointers[MOST_CUDNN_POINTERS] = {0};
    int64_t count = 0;
    if (!get || !pack ||
        get(pack, DATA_POINTERS, TYPE_POINTER, MOST_CUDNN_POINTERS, &count, pointers))
        return;
    for (int i = 0; i < count && i < MOST_CUDNN_POINTERS; i++)
        visitor->visit(visitor, pointers[i], WORD_IS_IN_ARRAY, 3);
}

static void visit_call(Visitor *visitor)
{
    const LaunchCall *call = visitor->call;
    if (call->kernel)
        visit_kernel(visitor);
    for (unsigned rest = call->hook->symbol->pointer_words; rest; rest &= rest - 1) {
        int word = __builtin_ctz(rest);
        visitor->visit(visitor, call->arguments->words[word], WORD_IS_POINTER, word + 1);
    }
    if (visitor->wants_every_word && strcmp(call->hook->name, "cudnnBackendExecute") == 0)
        visit_cudnn_pack(visitor);
}

/* Sizes and flags lie below a GPU's addresses, and most floats above. */
static bool may_be_on_a_gpu(CUdeviceptr word)
{
    return word >> 32 && !(word >> 57);
}

static void judge(Visitor *visitor, CUdeviceptr word, WordKind kind, int argument)
{
    bool is_pointer = kind == WORD_IS_POINTER;
    if (visitor->count == MOST_STRAYS || !(is_pointer ? word : may_be_on_a_gpu(word)))
        return;
    CUcontext context = visitor->call->context;
    Target target = pointer_target(context, word);
    /* The end of an allocation of this GPU's may be the start of another's. */
    if (target.kind == TARGET_OTHER_GPU &&
        pointer_target(context, word - 1).kind != TARGET_IN_REACH)
        visitor->strays[visitor->count++] = (Stray){argument, (signed char)target.device};
    if (target.kind == TARGET_NOT_CUDAS && is_pointer && pointer_is_stranded_on_host(context, word))
        visitor->strays[visitor->count++] = (Stray){argument, STRAY_ON_HOST};
}

static bool has_used_several_gpus(void)
{
    static atomic_int streams_seen;
    static atomic_bool answer;
    for (int i = streams_seen; !answer && i < markers_count(); streams_seen = ++i) {
        if (markers_at(i)->device->ordinal != markers_at(0)->device->ordinal)
            answer = true;
    }
    return answer;
}

void operands_find_strays(const LaunchCall *call, Stray *strays)
{
    /* With no types, only an address in another GPU's memory shows itself to be a pointer. */
    if (!call->kernel || !call->kernel->types.is_untyped || has_used_several_gpus())
        visit_call(&(Visitor){.visit = judge, .call = call, .strays = strays});
}

static void keep(Visitor *visitor, CUdeviceptr word, WordKind kind, int Py_UNUSED(argument))
{
    if (!may_be_on_a_gpu(word) || (kind == WORD_IS_IN_VALUE && !visitor->trusts_structs))
        return;
    Address address = {.address = word, .is_sure = kind != WORD_IS_IN_VALUE};
    if (address.is_sure) {
        Target target = pointer_target(visitor->call->context, word);
        if (target.kind == TARGET_NOT_CUDAS)
            return;
        address.allocation = target.allocation;
    }
    if (visitor->count == visitor->capacity) {
        size_t capacity = 2 * visitor->capacity ?: 4;
        Addresses *more = realloc(visitor->addresses, sizeof *more + capacity * sizeof address);
        if (!more)
            return;
        visitor->addresses = more;
        visitor->capacity = capacity;
    }
    visitor->addresses->items[visitor->count++] = address;
}

Addresses *operands_list(const LaunchCall *call, bool with_structs)
{
    Visitor visitor = {
        .visit = keep, .call = call, .wants_every_word = true, .trusts_structs = with_structs};
    visit_call(&visitor);
    if (visitor.addresses) {
        visitor.addresses->count = visitor.count;
        visitor.addresses->free_count = pointers_free_count();
    }
    return visitor.addresses;
}
