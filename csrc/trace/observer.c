#include "observer.h"
#include "checks/bad_value.h"
#include "plans.h"
#include "surveys.h"

enum { MOST_CALLS = 32 };

/* A call that has started on this thread. Only the outermost op on plain tensors is surveyed: what
 * it does inside, with scratch memory and passing NaNs, is its own affair. */
typedef struct {
    const Record *record;
    NodeId first_node;
    Op *op;
    /* The rest is for the call that runs a node of backward. */
    const char *node;
    Site forward;
    int python_depth;
} Call;

static _Thread_local struct {
    const Record *inside; /* the op whose inner ops are left alone */
    int depth;
    Call *calls;
} thread;

void (*observer_on_news)(void);
atomic_bool loss_is_scaled, has_met_capture;
_Thread_local bool observer_is_paused;

static bool starts_with(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

static Call *running_node(void)
{
    for (int i = thread.depth - 1; i >= 0; i--) {
        if (thread.calls[i].node)
            return &thread.calls[i];
    }
    return NULL;
}

static int depth_of(const Stack *stack)
{
    return stack ? stack->depth : 0;
}

static void copy_name(char to[NAME_BYTES], const char *name)
{
    memcpy(to, name, strnlen(name, NAME_BYTES - 1));
}

static void finish(Op *op, const char *name)
{
    copy_name(op->name, name);
    op->site = site_here();
    op->is_scaled = loss_is_scaled;
    op->thread = PyThread_get_thread_ident();
    op->checks_made = subject_latest_order();
    const Call *node = running_node();
    if (node) {
        op->is_in_backward = true;
        op->is_from_python = depth_of(op->site.stack) > node->python_depth;
        op->forward = site_copy(node->forward);
        copy_name(op->node, node->node);
    }
}

static bool has_surveys(const Operands *operands)
{
    for (int i = 0; i < operands->count; i++) {
        if (operands->items[i].repeats)
            return true;
    }
    return false;
}

static void survey(Operands *operands)
{
    if (operands->is_incomplete && !surveys_trouble)
        surveys_trouble = CUDA_ERROR_OUT_OF_MEMORY;
    if (!surveys_start(operands))
        has_met_capture = true;
}

static void start_op(Call *call, Values arguments, Plan plan)
{
    Op *op = call->op = op_new();
    if (!op)
        return;
    for (size_t i = 0; i < arguments.count && i < 64; i++) {
        bool is_read = plan.reads >> i & 1, is_written = plan.writes >> i & 1;
        int first = op->before.count;
        if (is_read)
            operands_add_value(&op->before, &arguments.items[i], (int)i);
        /* PyTorch has dropped the arguments by the end, so they are described now. */
        if (is_written && is_read)
            operands_copy_from(&op->after, &op->before, first);
        else if (is_written)
            operands_add_value(&op->after, &arguments.items[i], (int)i);
    }
    survey(&op->before);
}

static void op_starts(const Record *record)
{
    static const char node_prefix[] = "autograd::engine::evaluate_function: ";
    if (thread.inside || observer_is_paused || thread.depth == MOST_CALLS)
        return;
    static _Thread_local Call calls[MOST_CALLS];
    thread.calls = calls;
    Call *call = &calls[thread.depth++];
    *call = (Call){.record = record, .first_node = abi_next_node()};

    const char *name = record_name(record), *overload = record_overload(record);
    if (!overload) {
        if (starts_with(name, node_prefix)) {
            Stack *stack = stack_capture();
            call->node = name + strlen(node_prefix);
            call->python_depth = depth_of(stack);
            stack_release(stack);
        }
        return;
    }
    const Plan *plan = plan_of(name, overload);
    Values arguments = record_arguments(record);
    if (plan && plan->is_view)
        return;
    Holding holding = values_holding(arguments);
    if (holding & HOLDS_WRAPPER)
        return;
    /* A collective works on a stream of its own, and returns before its results are there. */
    if (plan || strstr(name, "c10d") || starts_with(name, "cudadbg"))
        thread.inside = record;
    if (plan && !plan->makes_tensors && !(holding & HOLDS_GPU))
        return;
    /* Another library's op may call ATen's from Python lines of its own, so those are followed. */
    if (plan || !thread.inside)
        start_op(call, arguments, plan ? *plan : (Plan){.reads = ~0ULL});
}

/* An op returns the arguments that it wrote. It may have resized one, and freed its old memory. */
static void merge_returned(Operands *after, int written)
{
    Operand *items = after->items;
    for (int argument = 0; argument < written; argument++) {
        for (int result = written; result < after->count; result++) {
            if (items[result].tensor != items[argument].tensor)
                continue;
            items[result].place = items[argument].place;
            items[argument] = items[result];
            items[result] = items[--after->count];
            break;
        }
    }
}

static void end_op(const Call *call)
{
    Op *op = call->op;
    Values results = {0};
    if (!record_results(call->record, &results))
        op->after.count = 0;
    int written = op->after.count;
    for (size_t i = 0; i < results.count; i++)
        operands_add_value(&op->after, &results.items[i], -1 - (int)i);
    merge_returned(&op->after, written);
    survey(&op->after);
    if (!has_surveys(&op->before) && !has_surveys(&op->after)) {
        sites_note_nodes(call->first_node, NULL);
        op_free(op);
        return;
    }
    finish(op, record_name(call->record));
    sites_note_nodes(call->first_node, &op->site);
    ops_add(op);
}

static void op_ends(const Record *record)
{
    if (thread.inside && thread.inside != record)
        return;
    thread.inside = NULL;
    /* A named span need not end in the order in which it began. */
    int at = thread.depth - 1;
    while (at >= 0 && thread.calls[at].record != record)
        at--;
    if (at < 0)
        return;
    Call call = thread.calls[at];
    memmove(&thread.calls[at], &thread.calls[at + 1], (size_t)(--thread.depth - at) * sizeof call);
    if (call.node) {
        stack_release(call.forward.stack);
    } else if (!call.op) {
        sites_note_nodes(call.first_node, NULL);
    } else {
        end_op(&call);
        if (ops_have_news() || surveys_trouble)
            observer_on_news();
    }
}

static void node_starts(NodeId node)
{
    Call *call = running_node();
    if (call && !call->forward.stack)
        call->forward = site_of_node(node);
}

const Observer op_observer = {op_starts, op_ends, node_starts};

bool observer_look_at(const char *name, Operands operands)
{
    Op *op = calloc(1, sizeof *op);
    if (!op) {
        free(operands.items);
        return false;
    }
    op->before = operands;
    op->is_note = !operands.count;
    survey(&op->before);
    finish(op, name);
    ops_add(op);
    return true;
}
