/* The only file that knows CPython's frames.
 *
 * A thread may read its own frames without the GIL: it is inside a C call, so they cannot change,
 * and they keep their code objects and those objects' immutable strings alive. */
#define Py_BUILD_CORE_MODULE
#include "stacks.h"
#include "os/system.h"
#include "records.h"

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe.h>
#else
#include <internal/pycore_frame.h>
#endif
#pragma GCC diagnostic pop

#if PY_VERSION_HEX < 0x030D0000
#define Py_IsFinalizing _Py_IsFinalizing
#endif

enum { CACHE_SETS = 1024, CACHE_WAYS = 4 };

/* Both caches have a fixed size and own one reference to each entry. */
static Frame *frame_cache[CACHE_SETS][CACHE_WAYS];
static Stack *stack_cache[CACHE_SETS][CACHE_WAYS];
static unsigned evictions;
static BriefLock cache_lock;

static PyTypeObject *frame_type;
static atomic_int running_cell;

static uint64_t mix(uint64_t value)
{
    return value * 0x9E3779B97F4A7C15ULL;
}

static unsigned set_of(uint64_t hash)
{
    return (unsigned)(mix(hash) >> 40) % CACHE_SETS;
}

#if PY_VERSION_HEX >= 0x030C0000

static uint32_t code_version(const PyCodeObject *code)
{
    return code->co_version;
}

#else

/* 3.11 gives code objects no serial number and no watcher, so count the deaths at each address.
 * Addresses that share a counter only cost each other a cache miss. */
static _Atomic uint32_t code_deaths[CACHE_SETS];
static destructor free_code;

static _Atomic uint32_t *deaths_at(const void *code)
{
    return &code_deaths[(uintptr_t)code / 16 % CACHE_SETS];
}

static void count_code_death(PyObject *code)
{
    ++*deaths_at(code);
    free_code(code);
}

static void start_counting_deaths(void)
{
    if (!free_code) {
        free_code = PyCode_Type.tp_dealloc;
        PyCode_Type.tp_dealloc = count_code_death;
    }
}

static uint32_t code_version(const PyCodeObject *code)
{
    return atomic_load_explicit(deaths_at(code), memory_order_relaxed);
}

#endif

static _PyInterpreterFrame *innermost_frame(const PyThreadState *thread)
{
    /* At exit, a daemon thread's state is freed while that thread may still be launching. */
    if (!thread || Py_IsFinalizing())
        return NULL;
#if PY_VERSION_HEX >= 0x030D0000
    return thread->current_frame;
#else
    return thread->cframe->current_frame;
#endif
}

static inline int read_keys(const PyThreadState *thread, FrameKey *keys, uint64_t *hash)
{
    int depth = 0;
    uint64_t sum = 0;
    for (_PyInterpreterFrame *frame = innermost_frame(thread); frame && depth < STACK_MAX_DEPTH;
         frame = frame->previous) {
        if (_PyFrame_IsIncomplete(frame))
            continue;
#if PY_VERSION_HEX >= 0x030D0000
        const PyCodeObject *code = _PyFrame_GetCode(frame);
#else
        const PyCodeObject *code = frame->f_code;
#endif
        FrameKey key = {code, code_version(code),
                        (uint32_t)(_PyInterpreterFrame_LASTI(frame) * sizeof(_Py_CODEUNIT))};
        keys[depth++] = key;
        sum = sum * 31 + ((uintptr_t)code ^ ((uint64_t)key.offset << 44) ^ key.version);
    }
    *hash = sum;
    return depth;
}

int stack_peek(const PyThreadState *thread, FrameKey keys[STACK_MAX_DEPTH])
{
    uint64_t hash = 0;
    return read_keys(thread, keys, &hash);
}

void stack_first_arguments(const void *code, const void **innermost, const void **outermost)
{
    *innermost = *outermost = NULL;
    for (_PyInterpreterFrame *frame = innermost_frame(PyGILState_GetThisThreadState()); frame;
         frame = frame->previous) {
#if PY_VERSION_HEX >= 0x030D0000
        if (_PyFrame_IsIncomplete(frame) || _PyFrame_GetCode(frame) != code)
#else
        if (_PyFrame_IsIncomplete(frame) || frame->f_code != code)
#endif
            continue;
#if PY_VERSION_HEX >= 0x030E0000
        *outermost = PyStackRef_AsPyObjectBorrow(frame->localsplus[0]);
#else
        *outermost = frame->localsplus[0];
#endif
        *innermost = *innermost ?: *outermost;
    }
}

static bool same_key(FrameKey a, FrameKey b)
{
    return a.code == b.code && a.version == b.version && a.offset == b.offset;
}

/* Writes NUL-terminated UTF-8, lone surrogates included, and returns the end. Python's own
 * encoder allocates, which needs the GIL. */
static char *encode(char *out, PyObject *text)
{
    static const unsigned char lead[] = {0x00, 0xC0, 0xE0, 0xF0};
    for (Py_ssize_t i = 0; i < PyUnicode_GET_LENGTH(text); i++) {
        Py_UCS4 letter = PyUnicode_READ_CHAR(text, i);
        int trailing = (letter >= 0x80) + (letter >= 0x800) + (letter >= 0x10000);
        *out++ = (char)(lead[trailing] | letter >> (6 * trailing));
        while (trailing--)
            *out++ = (char)(0x80 | (letter >> (6 * trailing) & 0x3F));
    }
    *out++ = '\0';
    return out;
}

static size_t encoded_limit(PyObject *text)
{
    return (size_t)PyUnicode_GET_LENGTH(text) * (PyUnicode_IS_ASCII(text) ? 1 : 4) + 1;
}

/* Copies the names and lines: a notebook cell's code is freed long before its kernels fault. */
static Frame *new_frame(FrameKey key)
{
    PyCodeObject *code = (PyCodeObject *)key.code;
    Frame *frame =
        malloc(sizeof *frame + encoded_limit(code->co_filename) + encoded_limit(code->co_name));
    if (!frame)
        return NULL;
    atomic_init(&frame->references, 1);
    frame->key = key;
    frame->cell = running_cell;
    char *function = encode(frame->filename, code->co_filename);
    encode(function, code->co_name);
    frame->function = function;
    if (!PyCode_Addr2Location(code, (int)key.offset, &frame->line, &frame->column, &frame->end_line,
                              &frame->end_column))
        frame->line = frame->end_line = frame->column = frame->end_column = -1;
    return frame;
}

static void release_frame(Frame *frame)
{
    if (frame && --frame->references == 0)
        free(frame);
}

static Frame *intern_frame(FrameKey key)
{
    Frame **set = frame_cache[set_of((uintptr_t)key.code + key.offset + key.version)];
    unsigned way = 0;
    while (way < CACHE_WAYS && set[way] && !same_key(set[way]->key, key))
        way++;
    if (way == CACHE_WAYS) {
        way = evictions++ % CACHE_WAYS;
        release_frame(set[way]);
        set[way] = NULL;
    }
    if (!set[way])
        set[way] = new_frame(key);
    if (set[way])
        set[way]->references++;
    return set[way];
}

static const FrameKey *keys_of(const Stack *stack)
{
    return (const FrameKey *)&stack->frames[stack->depth];
}

/* The keys from `own_depth` on are those of `outer`. Their code may be gone, so its frames serve.
 */
static Stack *new_stack(const FrameKey *keys, int depth, uint64_t hash, int own_depth,
                        const Stack *outer)
{
    Stack *stack = malloc(sizeof *stack + (size_t)depth * (sizeof(Frame *) + sizeof *keys));
    if (!stack)
        return NULL;
    memcpy((void *)&stack->frames[depth], keys, (size_t)depth * sizeof *keys);
    atomic_init(&stack->references, 1);
    stack->hash = hash;
    for (stack->depth = 0; stack->depth < depth; stack->depth++) {
        if (stack->depth >= own_depth) {
            stack->frames[stack->depth] = outer->frames[stack->depth - own_depth];
            stack->frames[stack->depth]->references++;
            continue;
        }
        stack->frames[stack->depth] = intern_frame(keys[stack->depth]);
        if (!stack->frames[stack->depth]) {
            stack_release(stack);
            return NULL;
        }
    }
    return stack;
}

static bool same_stack(const Stack *stack, const FrameKey *keys, int depth, uint64_t hash)
{
    return stack->hash == hash && stack->depth == depth &&
           memcmp(keys_of(stack), keys, (size_t)depth * sizeof *keys) == 0;
}

Stack *stack_capture_inside(const Stack *outer)
{
    FrameKey keys[STACK_MAX_DEPTH];
    uint64_t hash = 0;
    int own_depth = read_keys(PyGILState_GetThisThreadState(), keys, &hash);
    int depth = own_depth;
    if (outer) {
        depth = Py_MIN(own_depth + outer->depth, STACK_MAX_DEPTH);
        memcpy(keys + own_depth, keys_of(outer), (size_t)(depth - own_depth) * sizeof *keys);
        hash = mix(hash) + outer->hash;
    }
    if (!depth)
        return NULL;

    brief_lock_acquire(&cache_lock);
    Stack **set = stack_cache[set_of(hash)];
    unsigned way = 0;
    while (way < CACHE_WAYS && set[way] && !same_stack(set[way], keys, depth, hash))
        way++;
    if (way == CACHE_WAYS || !set[way]) {
#if PY_VERSION_HEX < 0x030C0000
        /* Not at import, which changes nothing; no key is kept before this point. */
        start_counting_deaths();
#endif
        way = way == CACHE_WAYS ? evictions++ % CACHE_WAYS : way;
        stack_release(set[way]);
        set[way] = new_stack(keys, depth, hash, own_depth, outer);
    }
    Stack *stack = stack_retain(set[way]);
    brief_lock_release(&cache_lock);
    return stack;
}

Stack *stack_capture(void)
{
    return stack_capture_inside(NULL);
}

Stack *stack_retain(Stack *stack)
{
    if (stack)
        atomic_fetch_add_explicit(&stack->references, 1, memory_order_relaxed);
    return stack;
}

void stack_release(Stack *stack)
{
    if (!stack || --stack->references != 0)
        return;
    for (int i = 0; i < stack->depth; i++)
        release_frame(stack->frames[i]);
    free(stack);
}

static PyObject *decode(const char *text)
{
    return PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "surrogatepass");
}

PyObject *stack_to_python(const Stack *stack)
{
    int depth = stack ? stack->depth : 0;
    PyObject *frames = PyTuple_New(depth);
    for (int i = 0; frames && i < depth; i++) {
        const Frame *frame = stack->frames[depth - 1 - i];
        PyObject *item = record_new(frame_type, "O&iO&iiii", decode, frame->filename, frame->line,
                                    decode, frame->function, frame->end_line, frame->column,
                                    frame->end_column, frame->cell);
        if (item)
            PyTuple_SET_ITEM(frames, i, item);
        else
            Py_CLEAR(frames);
    }
    return frames;
}

static PyObject *current_stack(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    Stack *stack = stack_capture();
    PyObject *frames = stack_to_python(stack);
    stack_release(stack);
    return frames;
}

static PyObject *note_cell(PyObject *Py_UNUSED(module), PyObject *args)
{
    int number = 0;
    if (!PyArg_ParseTuple(args, "i", &number))
        return NULL;
    running_cell = number;
    Py_RETURN_NONE;
}

static PyObject *get_running_cell(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    return PyLong_FromLong(running_cell);
}

/* process_started() -> seconds since 1970. A file that is older holds the code that is running. */
static PyObject *process_started(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    return PyFloat_FromDouble(system_process_started());
}

void stacks_before_fork(void)
{
    brief_lock_acquire(&cache_lock);
}

void stacks_after_fork(void)
{
    brief_lock_release(&cache_lock);
}

int stacks_init(PyObject *module)
{
    frame_type = RECORD_TYPE(module, "StackFrame", "filename", "lineno", "function", "end_lineno",
                             "column", "end_column", RECORD_HIDDEN, "cell");
    return frame_type ? 0 : -1;
}

PyMethodDef stacks_methods[] = {
    {"current_stack", current_stack, METH_NOARGS, NULL},
    {"note_cell", note_cell, METH_VARARGS, NULL},
    {"process_started", process_started, METH_NOARGS, NULL},
    {"running_cell", get_running_cell, METH_NOARGS, NULL},
    {0},
};
