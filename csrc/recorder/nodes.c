/* A node holds the id of the thread that made it, and a number that this thread gives out only
 * once. Together they are the key to its stack, so a node that was not seen can match no other. */
#include "nodes.h"
#include "backward.h"
#include "captured.h"
#include "os/imports.h"
#include "os/system.h"

enum { TABLE_SIZE = 1 << 17, NUMBER_BITS = 40 };

/* Only this much of a node is ever read. Every node is several times as large. */
enum { NODE_WORDS = 12 };

typedef uint64_t NodeKey; /* 0 for no node: PyTorch's thread ids start at 1 */

typedef struct {
    NodeKey key;
    Stack *stack;
} Slot;

static Slot table[TABLE_SIZE];
static BriefLock lock;

const char *const node_hook_names[NODE_HOOKS] = {
    [NODE_NUMBERING] = "_ZN2at15sequence_number17get_and_incrementEv",
    [NODE_RUNNING] = "_ZN5torch8autograd6Engine17evaluate_functionERSt10shared_ptrINS0_9GraphTaskEE"
                     "PNS0_4NodeERNS0_11InputBufferERKS2_INS0_10ReadyQueueEE",
};
static const char THREAD_ID_NAME[] = "_ZN2at14RecordFunction15currentThreadIdEv";

typedef uint64_t (*Counter)(void);
typedef void (*Runner)(void *engine, void *task, const uint64_t *node, void *inputs, void *queue);

static _Atomic(void *) originals[NODE_HOOKS];
static _Atomic(Counter) current_thread_id;

/* Which words of a node hold the two. `thread_word` is set last, and is 0 until they are known. */
static atomic_int number_word, thread_word;

static const uint64_t PLANTED_NUMBER = 0x6375646164626721;

static _Thread_local struct {
    NodeKey running;
    bool plants_number;
} thread;

/* AccumulateGrad's number is the largest that there is, so it has no key. */
static NodeKey key_of(uint64_t thread_id, uint64_t number)
{
    bool fits = !(number >> NUMBER_BITS) && !(thread_id >> (64 - NUMBER_BITS));
    return fits && thread_id ? thread_id << NUMBER_BITS | number : 0;
}

static NodeKey key_in(const uint64_t *node)
{
    int word = thread_word;
    return word ? key_of(node[word], node[number_word]) : 0;
}

/* A thread fills the slots in order. The step keeps the threads' starting points far apart. */
static Slot *slot_of(NodeKey key)
{
    enum { THREAD_STEP = 81007 };
    return &table[(key + (key >> NUMBER_BITS) * THREAD_STEP) % TABLE_SIZE];
}

static Stack *find_stack(NodeKey key)
{
    if (!key)
        return NULL;
    const Slot *slot = slot_of(key);
    brief_lock_acquire(&lock);
    Stack *stack = slot->key == key ? stack_retain(slot->stack) : NULL;
    brief_lock_release(&lock);
    return stack;
}

Stack *nodes_running_stack(void)
{
    return find_stack(thread.running);
}

/* Autograd's own threads have few frames or none. A node that they make, for a checkpoint or for a
 * second backward, continues the stack of the node that is running. */
static Stack *stack_for_new_node(void)
{
    Stack *outer = thread.running && is_autograd_thread() ? nodes_running_stack() : NULL;
    if (!outer)
        return stack_capture();
    Stack *stack = stack_capture_inside(outer);
    stack_release(outer);
    return stack;
}

static uint64_t number_node(void)
{
    if (thread.plants_number) {
        thread.plants_number = false;
        return PLANTED_NUMBER;
    }
    uint64_t number = ((Counter)originals[NODE_NUMBERING])();
    NodeKey key = thread_word ? key_of(current_thread_id(), number) : 0;
    if (key) {
        Slot made = {key, stack_for_new_node()};
        Slot *slot = slot_of(key);
        brief_lock_acquire(&lock);
        Stack *oldest = slot->stack;
        *slot = made;
        brief_lock_release(&lock);
        stack_release(oldest);
    }
    return number;
}

static void return_to_node(const NodeKey *outer)
{
    thread.running = *outer;
}

static void run_node(void *engine, void *task, const uint64_t *node, void *inputs, void *queue)
{
    /* A node fails by a C++ exception. The clean-up runs then too, given -fexceptions. */
    __attribute__((cleanup(return_to_node), unused)) NodeKey outer = thread.running;
    thread.running = key_in(node);
    captured_clear_stack();
    ((Runner)originals[NODE_RUNNING])(engine, task, node, inputs, queue);
}

void *nodes_stand_in(NodeHook hook, void *original, const Library *importer)
{
    if (!current_thread_id)
        current_thread_id = (Counter)imports_resolve(importer, THREAD_ID_NAME, NULL);
    if (!current_thread_id)
        return NULL;
    if (!originals[hook])
        originals[hook] = original;
    if (!original || original != originals[hook])
        return NULL;
    return hook == NODE_NUMBERING ? (void *)number_node : (void *)run_node;
}

/* Copies the start of what a Python object points to. That may be no node, or no address at all. */
static bool read_node(PyObject *object, Py_ssize_t offset, uint64_t words[NODE_WORDS])
{
    const void *address = NULL;
    if (offset < 0 || offset > Py_TYPE(object)->tp_basicsize - (Py_ssize_t)sizeof address)
        return false;
    memcpy((void *)&address, (char *)object + offset, sizeof address);
    return address && system_try_read(words, address, NODE_WORDS * sizeof *words);
}

/* Gives the index of the one word in that range which holds `value`, or 0. */
static int only_word_with(const uint64_t *words, int start, int end, uint64_t value)
{
    int found = 0;
    for (int i = start; i < end && i < NODE_WORDS; i++) {
        if (words[i] == value && found)
            return 0;
        found = words[i] == value ? i : found;
    }
    return found;
}

/* learn_node_layout(make_node) -> whether nodes can be followed from now on.
 * The node that it makes gets a planted number, so the program's own numbers do not shift. */
static PyObject *learn_node_layout(PyObject *Py_UNUSED(module), PyObject *make_node)
{
    enum { MOST_WORDS_BETWEEN = 4 };
    if (thread_word || !originals[NODE_NUMBERING] || !originals[NODE_RUNNING])
        return PyBool_FromLong(thread_word);
    /* A collection could run the program's own code, whose node would get that number. */
    int collects = PyGC_Disable();
    thread.plants_number = true;
    PyObject *node = PyObject_CallNoArgs(make_node);
    thread.plants_number = false;
    if (collects)
        PyGC_Enable();
    if (!node)
        return NULL;
    uint64_t words[NODE_WORDS] = {0};
    bool is_read = read_node(node, sizeof(PyObject), words);
    int word = is_read ? only_word_with(words, 1, NODE_WORDS, PLANTED_NUMBER) : 0;
    if (word) {
        number_word = word;
        thread_word =
            only_word_with(words, word + 1, word + 1 + MOST_WORDS_BETWEEN, current_thread_id());
    }
    Py_DECREF(node);
    return PyBool_FromLong(thread_word);
}

static PyObject *give_stack(Stack *stack)
{
    PyObject *frames = stack_to_python(stack);
    stack_release(stack);
    return frames;
}

/* node_stack(object, offset, number) -> the stack of the node that `object` points to at `offset`.
 * It is empty unless a node with that number is there, and was seen. */
static PyObject *node_stack(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *object = NULL;
    Py_ssize_t offset = 0;
    unsigned long long number = 0;
    if (!PyArg_ParseTuple(args, "OnK", &object, &offset, &number))
        return NULL;
    uint64_t words[NODE_WORDS];
    bool is_there = thread_word && read_node(object, offset, words) && words[number_word] == number;
    return give_stack(is_there ? find_stack(key_in(words)) : NULL);
}

static PyObject *running_node_stack(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    return give_stack(nodes_running_stack());
}

void nodes_before_fork(void)
{
    brief_lock_acquire(&lock);
}

void nodes_after_fork(void)
{
    brief_lock_release(&lock);
}

PyMethodDef nodes_methods[] = {
    {"learn_node_layout", learn_node_layout, METH_O, NULL},
    {"node_stack", node_stack, METH_VARARGS, NULL},
    {"running_node_stack", running_node_stack, METH_NOARGS, NULL},
    {0},
};
