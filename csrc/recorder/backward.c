#include "backward.h"
#include "os/system.h"

typedef struct Call {
    Stack *stack;
    struct Call *next;
} Call;

static _Atomic(Call *) calls;
static Lock lock = LOCK_INITIALIZER;
static _Thread_local bool is_waiting;

bool is_autograd_thread(void)
{
    /* Asked once: a thread is named before its first task, and the question is a system call. */
    static _Thread_local enum { NOT_ASKED, NO, YES } answer;
    if (answer == NOT_ASKED)
        answer = system_thread_is_named("pt_autograd") ? YES : NO;
    return answer == YES;
}

bool backward_context(Stack *callers[BACKWARD_CALLERS])
{
    if (!atomic_load_explicit(&calls, memory_order_relaxed))
        return false;
    if (is_waiting || !is_autograd_thread())
        return is_waiting;
    lock_acquire(&lock);
    for (const Call *call = calls; call && !callers[1]; call = call->next) {
        if (call->stack != callers[0])
            callers[callers[0] != NULL] = stack_retain(call->stack);
    }
    lock_release(&lock);
    return true;
}

static void unlink_call(Call *call)
{
    if (calls == call) {
        calls = call->next;
        return;
    }
    for (Call *before = calls; before; before = before->next) {
        if (before->next == call)
            before->next = call->next;
    }
}

PyObject *call_as_backward(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count,
                           PyObject *keywords)
{
    if (count < 1) {
        PyErr_SetString(PyExc_TypeError, "a function is needed");
        return NULL;
    }
    /* A backward inside a backward, as in checkpointing, belongs to the outer one. */
    if (is_waiting || is_autograd_thread())
        return PyObject_Vectorcall(args[0], args + 1, (size_t)count - 1, keywords);
    /* On the heap: a daemon thread can be ended inside the call, and its C stack unmapped. */
    Call *call = malloc(sizeof *call);
    if (!call)
        return PyErr_NoMemory();
    call->stack = stack_capture();
    lock_acquire(&lock);
    call->next = calls;
    calls = call;
    lock_release(&lock);

    is_waiting = true;
    PyObject *result = PyObject_Vectorcall(args[0], args + 1, (size_t)count - 1, keywords);
    is_waiting = false;

    lock_acquire(&lock);
    unlink_call(call);
    lock_release(&lock);
    stack_release(call->stack);
    free(call);
    return result;
}

void backward_after_fork(void)
{
    calls = NULL;
    lock_reset(&lock);
}
