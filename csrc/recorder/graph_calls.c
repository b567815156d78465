#include "launches.h"

#include "graph_calls.h"
#include "graph_updates.h"
#include "graphs.h"

#include <fnmatch.h>

typedef struct {
    Symbol symbol; /* first, so that a hook's symbol leads here */
    int (*record)(const Hook *hook, const Arguments *arguments);
} GraphCall;

static int forward(const Hook *hook, const Arguments *arguments)
{
    return driver_note(call_forward(hook, arguments));
}

static void *argument(const Arguments *arguments, int word)
{
    return (void *)arguments->words[word];
}

/* The handle that a successful call has stored through that argument. */
static void *result_in(const Arguments *arguments, int word)
{
    void *const *place = argument(arguments, word);
    return place ? *place : NULL;
}

static int begin_any_capture(const Hook *hook, const Arguments *arguments, bool is_new_graph)
{
    if (!launches_are_recorded())
        return forward(hook, arguments);
    CUstream stream = call_stream(hook, arguments);
    captured_prepare();
    capture_start(stream);
    int result = forward(hook, arguments);
    if (result)
        capture_end(stream);
    else
        captured_open(stream, is_new_graph);
    return result;
}

static int begin_capture(const Hook *hook, const Arguments *arguments)
{
    return begin_any_capture(hook, arguments, true);
}

static int begin_capture_to_graph(const Hook *hook, const Arguments *arguments)
{
    return begin_any_capture(hook, arguments, false);
}

/* (stream, &graph) */
static int end_capture(const Hook *hook, const Arguments *arguments)
{
    CUstream stream = call_stream(hook, arguments);
    Capture capture = captured_add_last_nodes(stream);
    int result = forward(hook, arguments);
    capture_end(stream);
    if (!result && capture.id)
        captured_close(&capture);
    return result;
}

/* The graph's record, if it has one. Nodes that were added by hand make a gap in it. */
static GraphRecord *checked_record(CUgraph graph)
{
    GraphRecord *record = graphs_with_handle(graph);
    size_t count = 0;
    if (record && !CU(cuGraphGetNodes, graph, NULL, &count).code)
        record->has_gaps |= count != record->node_count;
    return record;
}

/* Gives a clone or an executable the record of the graph that it was made from. */
static void derive(const void *handle, CUgraph graph, bool keeps_markers)
{
    graphs_lock();
    GraphRecord *record = checked_record(graph);
    graphs_set_handle(handle, record);
    if (record && !keeps_markers)
        record->markers_mislead = true;
    graphs_unlock();
}

/* (&clone, graph) */
static int clone_graph(const Hook *hook, const Arguments *arguments)
{
    int result = forward(hook, arguments);
    if (!result)
        derive(result_in(arguments, 0), argument(arguments, 1), true);
    return result;
}

/* (&executable, graph, ...) */
static int instantiate(const Hook *hook, const Arguments *arguments)
{
    int result = clone_graph(hook, arguments);
    if (!result)
        updates_note_shape(result_in(arguments, 0), argument(arguments, 1));
    return result;
}

/* (&node, graph, dependencies, count, child) */
static int add_child(const Hook *hook, const Arguments *arguments)
{
    int result = forward(hook, arguments);
    if (result)
        return result;
    CUgraph graph = argument(arguments, 1);
    graphs_lock();
    GraphRecord *child = checked_record(argument(arguments, 4));
    GraphRecord *parent = graphs_with_handle(graph);
    if (!parent && child) {
        parent = graphs_add(graph, NULL);
        graphs_set_handle(graph, parent);
    }
    if (parent) {
        graphs_add_child(parent, child);
        parent->node_count++;
    }
    graphs_unlock();
    return 0;
}

/* Makes an update from a copy of the graph in argument `word` whose markers fit the executable.
 * Returns whether it did. If not, the program's own call is made, and gives its own error. */
static bool update_from_copy(const Hook *hook, const Arguments *arguments, int word,
                             CUgraphNode node)
{
    CUgraph copy = updates_fit(argument(arguments, 0), node, argument(arguments, word));
    if (!copy)
        return false;
    Arguments changed = *arguments;
    changed.words[word] = (uintptr_t)copy;
    bool had_no_error = hook->peek_error && hook->take_error && !hook->peek_error();
    int result = forward(hook, &changed);
    if (result && had_no_error)
        hook->take_error();
    (void)CU(cuGraphDestroy, copy);
    return !result;
}

/* (executable, graph, ...) */
static int update(const Hook *hook, const Arguments *arguments)
{
    bool is_from_copy = update_from_copy(hook, arguments, 1, NULL);
    int result = is_from_copy ? 0 : forward(hook, arguments);
    if (!result)
        derive(argument(arguments, 0), argument(arguments, 1), !is_from_copy);
    return result;
}

/* (executable, node, child). The record would be wrong for this executable alone. */
static int update_child(const Hook *hook, const Arguments *arguments)
{
    bool is_from_copy = update_from_copy(hook, arguments, 2, argument(arguments, 1));
    int result = is_from_copy ? 0 : forward(hook, arguments);
    if (!result)
        derive(argument(arguments, 0), NULL, true);
    return result;
}

/* (executable, node, ...) */
static int edit_executable(const Hook *hook, const Arguments *arguments)
{
    graphs_lock();
    GraphRecord *record = graphs_with_handle(argument(arguments, 0));
    /* The node may be in a child. */
    bool is_any = record && record->child_count;
    for (GraphRecord *each = is_any ? graphs_newest() : NULL; each; each = each->older)
        each->was_edited |= each->times_embedded > 0;
    if (record)
        record->was_edited = true;
    graphs_unlock();
    return forward(hook, arguments);
}

/* (node, ...). A node does not tell which graph it is in. */
static int edit_node(const Hook *hook, const Arguments *arguments)
{
    graphs_lock();
    for (GraphRecord *record = graphs_newest(); record; record = record->older)
        record->was_edited = true;
    graphs_unlock();
    return forward(hook, arguments);
}

/* (handle). It is forgotten first: another thread may be given it as soon as the call is made. */
static int destroy(const Hook *hook, const Arguments *arguments)
{
    derive(argument(arguments, 0), NULL, true);
    return forward(hook, arguments);
}

static int destroy_executable(const Hook *hook, const Arguments *arguments)
{
    updates_note_shape(argument(arguments, 0), NULL);
    return destroy(hook, arguments);
}

/* The driver's function and the runtime's take the same arguments, as far as they are read. */
#define CALL(name, function) {{.pattern = (name), .role = ROLE_GRAPH_CALL}, function}
#define CALLS(name, function) CALL("cu" name, function), CALL("cuda" name, function)

static const GraphCall calls[] = {
    CALLS("StreamBeginCaptureToGraph*", begin_capture_to_graph),
    CALLS("StreamBeginCapture*", begin_capture),
    CALLS("StreamEndCapture", end_capture),
    CALLS("GraphClone", clone_graph),
    CALLS("GraphInstantiate*", instantiate),
    CALLS("GraphAddChildGraphNode", add_child),
    CALLS("GraphExecUpdate*", update),
    CALLS("GraphExecChildGraphNodeSetParams", update_child),
    CALLS("GraphExecNodeSetParams*", edit_executable),
    CALLS("GraphExec[KM]e*NodeSetParams*", edit_executable),
    CALLS("GraphNodeSetEnabled", edit_executable),
    CALLS("GraphNodeSetParams*", edit_node),
    CALLS("Graph[KM]e*NodeSetParams*", edit_node),
    CALLS("GraphDestroyNode", edit_node),
    CALLS("GraphDestroy", destroy),
    CALLS("GraphExecDestroy", destroy_executable),
};

const Symbol *graph_call_find(const char *name)
{
    for (size_t i = 0; i < sizeof calls / sizeof *calls; i++) {
        if (fnmatch(calls[i].symbol.pattern, name, 0) == 0)
            return &calls[i].symbol;
    }
    return NULL;
}

int graph_call_record(const Hook *hook, const Arguments *arguments)
{
    return ((const GraphCall *)hook->symbol)->record(hook, arguments);
}

bool graph_calls_outlast_watch(void)
{
    graphs_lock();
    const GraphRecord *record = graphs_newest();
    while (record && record->life.is_over)
        record = record->older;
    graphs_unlock();
    return record != NULL;
}
