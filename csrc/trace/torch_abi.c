#include "torch_abi.h"
#include "os/libraries.h"
#include "os/system.h"

enum { SCOPE_OP = 0, SCOPE_NODE = 1, SCOPES = 10 };

/* at::RecordFunctionCallback */
typedef struct {
    void (*start)(void);
    void (*end)(const Record *record, void *context);
    double probability;
    bool scopes[SCOPES];
    bool needs_inputs, needs_outputs, needs_ids;
} Callback;

/* In PyTorch's stable C interface, a tensor is the address of a pointer to its TensorImpl. */
typedef const void *const *Handle;

static struct {
    u64 (*add_callback)(Callback callback);
    void (*remove_callback)(u64 handle);
    const char *(*name)(const Record *record);
    const char *(*overload)(const Record *record);
    size_t (*count_arguments)(const Record *record);
    size_t (*count_results)(const Record *record);
    u64 (*thread)(void);
    u64 (*next_number)(void);
    int (*rank)(Handle tensor, i64 *rank);
    int (*shape)(Handle tensor, const i64 **shape);
    int (*strides)(Handle tensor, const i64 **strides);
    int (*dtype)(Handle tensor, int *dtype);
    int (*device)(Handle tensor, int *device);
    int (*offset)(Handle tensor, i64 *elements);
    int (*storage_bytes)(Handle tensor, i64 *bytes);
    int (*stream)(int device, CUstream *stream);
} torch;

/* Where fields are, in words. Those that are not searched for lie beside one that is. */
static struct {
    int arguments, results; /* in a Record */
    int keys, storage;      /* in a TensorImpl */
    int data;               /* in a StorageImpl */
} field;
enum { KIND_BEFORE_ARGUMENTS = 2, NUMBER_BEFORE_ARGUMENTS = 1, THREAD_AFTER_RESULTS = 3 };
enum { LIST_START = 2 };

static struct {
    uint32_t tensor, list, number;
} tag;

/* Sets of dispatch keys. A plain tensor has all the keys of an inference tensor, and no more than
 * those of an ordinary one. */
typedef struct {
    u64 least, most;
} Plain;
static Plain on_gpu, on_host;
static u64 wrapper_keys;

enum { TYPE_INT64 = 4, TYPE_FLOAT32 = 6, TYPE_FLOAT64 = 7, SCALAR_TYPES = 16 };
static const Dtype *dtypes[SCALAR_TYPES];
static bool is_set_up;
static _Atomic(const Observer *) observer;

static u64 word(const void *object, int index)
{
    u64 value = 0;
    memcpy(&value, (const char *)object + index * sizeof value, sizeof value);
    return value;
}

static const void *pointer(const void *object, int index)
{
    return (const void *)(uintptr_t)word(object, index);
}

static Values vector_at(const void *object, int index)
{
    return (Values){pointer(object, index),
                    (word(object, index + 1) - word(object, index)) / sizeof(Value)};
}

/* A start callback returns an empty unique_ptr, through an address that the caller passes. */
#ifdef __aarch64__
#define START_CALLBACK(name)                                                                       \
    __attribute__((used)) static void name##_body(const Record *record);                           \
    void name(void);                                                                               \
    __asm__(".pushsection .text\n.p2align 2\n.hidden " #name "\n.globl " #name "\n" #name ":\n"    \
            "hint 34\nstr xzr, [x8]\nb " #name "_body\n.popsection");                              \
    static void name##_body(const Record *record)
#else
#define START_CALLBACK(name)                                                                       \
    static void name##_body(const Record *record);                                                 \
    static void **name(void **context, const Record *record)                                       \
    {                                                                                              \
        *context = NULL;                                                                           \
        name##_body(record);                                                                       \
        return context;                                                                            \
    }                                                                                              \
    static void name##_body(const Record *record)
#endif

START_CALLBACK(trace_op_starts)
{
    observer->op_starts(record);
}

static void trace_op_ends(const Record *record, void *Py_UNUSED(context))
{
    observer->op_ends(record);
}

START_CALLBACK(trace_node_starts)
{
    observer->node_starts((NodeId){word(record, field.results + THREAD_AFTER_RESULTS),
                                   word(record, field.arguments - NUMBER_BEFORE_ARGUMENTS)});
}

static void set_observer(const Observer *wanted)
{
    static u64 handles[2];
    if (wanted)
        observer = wanted;
    if (wanted && !handles[0]) {
        handles[0] = torch.add_callback((Callback){(void (*)(void))trace_op_starts,
                                                   trace_op_ends,
                                                   1,
                                                   {[SCOPE_OP] = true},
                                                   true,
                                                   true,
                                                   false});
        /* Without its inputs: a second reference would make autograd copy a gradient. */
        handles[1] = torch.add_callback((Callback){.start = (void (*)(void))trace_node_starts,
                                                   .probability = 1,
                                                   .scopes = {[SCOPE_NODE] = true}});
    } else if (!wanted && handles[0]) {
        torch.remove_callback(handles[0]);
        torch.remove_callback(handles[1]);
        handles[0] = 0;
    }
}

bool abi_observe(const Observer *wanted)
{
    if (is_set_up)
        set_observer(wanted);
    return is_set_up;
}

const char *record_name(const Record *record)
{
    return torch.name(record);
}

const char *record_overload(const Record *record)
{
    bool has_schema = (uint8_t)word(record, field.arguments - KIND_BEFORE_ARGUMENTS) == 1;
    return has_schema ? torch.overload(record) : NULL;
}

/* TorchScript and torch.func leave the rest of their stack in front of an op's own values. */
static Values top_of(Values stack, size_t count)
{
    return stack.count > count ? (Values){stack.items + stack.count - count, count} : stack;
}

Values record_arguments(const Record *record)
{
    Values stack = {pointer(record, field.arguments), word(record, field.arguments + 1)};
    return top_of(stack, torch.count_arguments(record));
}

bool record_results(const Record *record, Values *results)
{
    size_t count = torch.count_results(record);
    *results = top_of(vector_at(record, field.results), count);
    return results->count == count;
}

NodeId abi_next_node(void)
{
    return (NodeId){torch.thread(), torch.next_number()};
}

bool abi_current_stream(int device, CUstream *stream)
{
    return torch.stream(device, stream) == 0;
}

static bool is_plain(u64 keys, Plain plain)
{
    return (keys & plain.least) == plain.least && !(keys & ~plain.most);
}

Holding values_holding(Values values)
{
    Holding holding = 0;
    for (size_t i = 0; i < values.count; i++) {
        const Value *value = &values.items[i];
        if (value->tag == tag.list)
            holding |= values_holding(vector_at(value->pointer, LIST_START));
        if (value->tag != tag.tensor)
            continue;
        u64 keys = word(value->pointer, field.keys);
        holding |= keys & wrapper_keys ? HOLDS_WRAPPER : is_plain(keys, on_gpu) ? HOLDS_GPU : 0;
    }
    return holding;
}

static bool make_room(Operands *operands, int more)
{
    if (operands->count + more <= operands->room)
        return true;
    int room = Py_MAX(operands->room * 2 + 3, operands->count + more);
    Operand *items = realloc(operands->items, (size_t)room * sizeof *items);
    if (!items) {
        operands->is_incomplete = true;
        return false;
    }
    operands->items = items;
    operands->room = room;
    return true;
}

static Operand *add(Operands *operands, OperandKind kind, int place, int item)
{
    if (!make_room(operands, 1))
        return NULL;
    Operand *operand = &operands->items[operands->count++];
    *operand = (Operand){.kind = kind, .place = place, .item = item};
    return operand;
}

/* Leaves the addresses 0 unless the storage holds every element. FSDP shrinks it to nothing. */
static void find_elements(Operand *operand, const void *tensor)
{
    const void *storage = pointer(tensor, field.storage);
    i64 first = 0, bytes = 0, width = operand->dtype->bytes;
    if (!storage || torch.offset(&tensor, &first) || torch.storage_bytes(&tensor, &bytes))
        return;
    i64 last = first;
    for (int i = 0; i < operand->rank; i++) {
        if (operand->shape[i] == 0 || operand->strides[i] < 0)
            return;
        last += (operand->shape[i] - 1) * operand->strides[i];
    }
    u64 start = word(storage, field.data);
    if (start && start % (u64)width == 0 && last < bytes / width) {
        operand->storage = start;
        operand->data = start + (u64)(first * width);
    }
}

static void read_number(Operand *operand)
{
    const void *data = (const void *)(uintptr_t)operand->data;
    if (operand->dtype == dtypes[TYPE_FLOAT64])
        operand->number = *(const double *)data;
    else if (operand->dtype == dtypes[TYPE_FLOAT32])
        operand->number = *(const float *)data;
    else if (operand->dtype == dtypes[TYPE_INT64])
        operand->number = (double)*(const i64 *)data;
    else
        return;
    operand->kind = OPERAND_NUMBER;
}

void operands_add_tensor(Operands *operands, const void *tensor, int place, int item)
{
    u64 keys = word(tensor, field.keys);
    Operand *operand = keys ? add(operands, OPERAND_OTHER, place, item) : NULL;
    if (operand)
        operand->tensor = tensor;
    bool is_on_gpu = is_plain(keys, on_gpu);
    if (!operand || !(is_on_gpu || is_plain(keys, on_host)))
        return;
    i64 rank = 0;
    int type = 0;
    const i64 *shape = NULL, *strides = NULL;
    if (torch.rank(&tensor, &rank) || rank > OPERAND_MAX_RANK || torch.dtype(&tensor, &type) ||
        type >= SCALAR_TYPES || !dtypes[type] || torch.shape(&tensor, &shape) ||
        torch.strides(&tensor, &strides) || torch.device(&tensor, &operand->device))
        return;
    operand->kind = is_on_gpu ? OPERAND_ON_GPU : OPERAND_ON_HOST;
    operand->dtype = dtypes[type];
    operand->rank = (int)rank;
    for (int i = 0; i < rank; i++) {
        operand->shape[i] = shape[i];
        operand->strides[i] = strides[i];
    }
    if (is_on_gpu || rank == 0)
        find_elements(operand, tensor);
    if (!is_on_gpu && operand->data)
        read_number(operand);
}

static void add_item(Operands *operands, const Value *value, int place, int item)
{
    if (value->tag == tag.tensor) {
        operands_add_tensor(operands, value->pointer, place, item);
    } else if (value->tag == tag.number) {
        Operand *operand = add(operands, OPERAND_NUMBER, place, item);
        if (operand)
            operand->number = value->number;
    }
}

void operands_add_value(Operands *operands, const Value *value, int place)
{
    if (value->tag != tag.list) {
        add_item(operands, value, place, -1);
        return;
    }
    Values list = vector_at(value->pointer, LIST_START);
    if (list.count && list.items->tag == tag.tensor && !make_room(operands, (int)list.count))
        return;
    for (size_t i = 0; i < list.count; i++)
        add_item(operands, &list.items[i], place, (int)i);
}

void operands_copy_from(Operands *operands, const Operands *others, int first)
{
    int count = others->count - first;
    if (!count || !make_room(operands, count))
        return;
    memcpy(operands->items + operands->count, others->items + first,
           (size_t)count * sizeof(Operand));
    operands->count += count;
}

/* Returns the name of a function that is missing, or NULL. */
static const char *find_functions(void)
{
#define FUNCTION(member, name)                                                                     \
    {                                                                                              \
        (void **)&torch.member, name                                                               \
    }
    static const struct {
        void **address;
        const char *name;
    } functions[] = {
        FUNCTION(add_callback, "_ZN2at17addGlobalCallbackENS_22RecordFunctionCallbackE"),
        FUNCTION(remove_callback, "_ZN2at14removeCallbackEm"),
        FUNCTION(name, "_ZNK2at14RecordFunction4nameEv"),
        FUNCTION(overload, "_ZNK2at14RecordFunction13overload_nameEv"),
        FUNCTION(count_arguments, "_ZNK2at14RecordFunction10num_inputsEv"),
        FUNCTION(count_results, "_ZNK2at14RecordFunction11num_outputsEv"),
        FUNCTION(thread, "_ZN2at14RecordFunction15currentThreadIdEv"),
        FUNCTION(next_number, "_ZN2at15sequence_number4peekEv"),
        FUNCTION(rank, "aoti_torch_get_dim"),
        FUNCTION(shape, "aoti_torch_get_sizes"),
        FUNCTION(strides, "aoti_torch_get_strides"),
        FUNCTION(dtype, "aoti_torch_get_dtype"),
        FUNCTION(device, "aoti_torch_get_device_index"),
        FUNCTION(offset, "aoti_torch_get_storage_offset"),
        FUNCTION(storage_bytes, "aoti_torch_get_storage_size"),
        FUNCTION(stream, "aoti_torch_get_current_cuda_stream"),
    };
#undef FUNCTION
    void *library = system_library("libtorch_cuda.so", false);
    const char *missing = library ? NULL : "libtorch_cuda.so";
    for (size_t i = 0; !missing && i < sizeof functions / sizeof *functions; i++) {
        *functions[i].address = system_symbol(library, functions[i].name);
        missing = *functions[i].address ? NULL : functions[i].name;
    }
    libraries_clear_error();
    return missing;
}

/* The index of the word with this value, or 0. */
static int search(const void *object, int words, u64 value)
{
    for (int i = 1; i < words; i++) {
        if (word(object, i) == value)
            return i;
    }
    return 0;
}

/* The probe is _foreach_add([tensor], [tensor], alpha=number). */
static _Thread_local struct {
    const void *tensor;
    double number;
    const Record *record;
    bool has_passed;
} probe;

enum { PROBE_ARGUMENTS = 3, RECORD_WORDS = 40, TENSOR_WORDS = 26, STORAGE_WORDS = 6 };

/* Reads no pointer before it is known to lead into this thread's stack, or to a list of one. */
static void probe_starts(const Record *record)
{
    enum { NEARBY_BYTES = 4096 };
    if (!probe.tensor || probe.record || strcmp(torch.name(record), "aten::_foreach_add") != 0)
        return;
    for (int i = KIND_BEFORE_ARGUMENTS; i < RECORD_WORDS && !probe.record; i++) {
        bool is_near = word(record, i) - (uintptr_t)record + NEARBY_BYTES < 2 * NEARBY_BYTES;
        if (!is_near || word(record, i + 1) != PROBE_ARGUMENTS)
            continue;
        const Value *given = pointer(record, i);
        if (given[2].number != probe.number || given[0].tag != given[1].tag)
            continue;
        Values list = vector_at(given[0].pointer, LIST_START);
        if (list.count != 1 || list.items->pointer != probe.tensor)
            return;
        field.arguments = i;
        tag.tensor = list.items->tag;
        tag.list = given[0].tag;
        tag.number = given[2].tag;
        probe.record = record;
    }
}

static void probe_ends(const Record *record)
{
    enum { MOST_WORDS_BETWEEN = 12 };
    if (record != probe.record)
        return;
    probe.record = NULL;
    for (int i = field.arguments + 2; i < field.arguments + MOST_WORDS_BETWEEN; i++) {
        if (word(record, i + 1) - word(record, i) != sizeof(Value) ||
            word(record, i + 2) != word(record, i + 1))
            continue;
        field.results = i;
        probe.has_passed = vector_at(record, i).items->tag == tag.list && record_overload(record) &&
                           word(record, i + THREAD_AFTER_RESULTS) == 0;
        return;
    }
}

static void probe_ignores(NodeId Py_UNUSED(node))
{
}

/* set_up_trace(run_probe, number, (tensor, keys, storage, data), gpu_keys, host_keys, wrapper_keys)
 */
PyObject *abi_set_up(PyObject *Py_UNUSED(module), PyObject *args)
{
    static const char *const names[SCALAR_TYPES] = {
        "uint8",   "int8",    "int16",           "int32",      "int64", "float16",
        "float32", "float64", [9] = "complex64", "complex128", "bool",  [15] = "bfloat16"};
    static const Observer prober = {probe_starts, probe_ends, probe_ignores};
    if (is_set_up)
        Py_RETURN_NONE;
    PyObject *run_probe = NULL;
    u64 tensor = 0, keys = 0, storage = 0, data = 0;
    if (!PyArg_ParseTuple(args, "Od(KKKK)(KK)(KK)K", &run_probe, &probe.number, &tensor, &keys,
                          &storage, &data, &on_gpu.least, &on_gpu.most, &on_host.least,
                          &on_host.most, &wrapper_keys))
        return NULL;
    const char *missing = find_functions();
    if (missing)
        return PyUnicode_FromFormat("%s is missing", missing);
    for (int i = 0; i < SCALAR_TYPES; i++)
        dtypes[i] = names[i] ? dtype_from_name(names[i]) : NULL;

    probe.tensor = (const void *)(uintptr_t)tensor;
    field.keys = search(probe.tensor, TENSOR_WORDS, keys);
    field.storage = search(probe.tensor, TENSOR_WORDS, storage);
    field.data = search((const void *)(uintptr_t)storage, STORAGE_WORDS, data);
    set_observer(&prober);
    PyObject *result = PyObject_CallNoArgs(run_probe);
    set_observer(NULL);
    probe.tensor = NULL;
    if (!result)
        return NULL;
    Py_DECREF(result);
    is_set_up = probe.has_passed && field.keys && field.storage && field.data;
    return is_set_up ? Py_NewRef(Py_None) : PyUnicode_FromString("its objects have a new layout");
}
