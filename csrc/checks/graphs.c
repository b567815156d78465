#include "graphs.h"
#include "gpu/capture.h"
#include "gpu/queries.h"
#include "gpu/wait.h"

enum { SLOTS_PER_BATCH = 4096 };

typedef struct GraphSlot {
    Verdict *verdict;
    CUdeviceptr verdict_on_device;
    Subject subject;
    CUstream stream; /* that it was captured on */
    unsigned meeting;
    bool owns_meeting;
    struct GraphSlot *next;
} GraphSlot;

/* What the graphs of one Device draw on. It grows to the most that was in use at once. */
typedef struct Stock {
    Device *device;
    GraphSlot *free;
    unsigned meetings_made, free_meeting_count, free_meetings[GRAPH_MEETINGS];
    size_t slots_in_use;
    struct Stock *next;
} Stock;

typedef struct Graph {
    cuuint64_t capture_id;
    GraphLife life;
    Stock *stock;
    GraphSlot *slots;
    PyObject *notes; /* what Python knows of it, or NULL */
    struct Graph *next;
} Graph;

static Stock *stocks;
static Graph *graphs; /* newest first */
static unsigned lives_collected;

static Stock *find_stock(Device *device)
{
    for (Stock *stock = stocks; stock; stock = stock->next) {
        if (stock->device == device)
            return stock;
    }
    Stock *stock = calloc(1, sizeof *stock);
    if (!stock) {
        PyErr_NoMemory();
        return NULL;
    }
    stock->device = device;
    stock->next = stocks;
    stocks = stock;
    return stock;
}

static void put_back(Stock *stock, GraphSlot *slot)
{
    if (slot->owns_meeting)
        stock->free_meetings[stock->free_meeting_count++] = slot->meeting;
    slot->owns_meeting = false;
    slot->next = stock->free;
    stock->free = slot;
}

static int add_slots(Stock *stock)
{
    GraphSlot *slots = calloc(SLOTS_PER_BATCH, sizeof *slots);
    if (!slots) {
        PyErr_NoMemory();
        return -1;
    }
    void *verdicts = NULL;
    CUdeviceptr on_device = 0;
    Status status;
    Py_BEGIN_ALLOW_THREADS
    ContextScope scope;
    status = device_enter(&scope, stock->device->ordinal, 0);
    if (!status.code)
        status = device_pin(SLOTS_PER_BATCH * sizeof(Verdict), &verdicts, &on_device);
    status = device_leave(&scope, status);
    Py_END_ALLOW_THREADS
    if (status.code || !verdicts) {
        free(slots);
        return raise_driver_error(status, stock->device->ordinal);
    }
    for (size_t i = SLOTS_PER_BATCH; i-- > 0;) {
        slots[i].verdict = (Verdict *)verdicts + i;
        slots[i].verdict_on_device = on_device + i * sizeof(Verdict);
        put_back(stock, &slots[i]);
    }
    return 0;
}

static GraphSlot *take_slot(Stock *stock)
{
    if (graphs_collect() < 0)
        return NULL;
    while (!stock->free) {
        if (add_slots(stock) < 0)
            return NULL;
    }
    GraphSlot *slot = stock->free;
    stock->free = slot->next;
    return slot;
}

/* Checks that were captured on one stream never run at once, so they share a meeting. */
static void choose_meeting(const Graph *graph, GraphSlot *slot)
{
    for (const GraphSlot *other = graph->slots; other; other = other->next) {
        if (other->stream == slot->stream) {
            slot->meeting = other->meeting;
            return;
        }
    }
    Stock *stock = graph->stock;
    slot->meeting = NO_MEETING;
    if (stock->free_meeting_count)
        slot->meeting = stock->free_meetings[--stock->free_meeting_count];
    else if (stock->meetings_made < GRAPH_MEETINGS)
        slot->meeting = VERDICT_SLOTS + stock->meetings_made++;
    slot->owns_meeting = slot->meeting != NO_MEETING;
}

static Graph *add_graph(Device *device, const Capture *capture)
{
    Stock *stock = find_stock(device);
    Graph *graph = stock ? calloc(1, sizeof *graph) : NULL;
    if (!graph) {
        PyErr_NoMemory();
        return NULL;
    }
    graph->capture_id = capture->id;
    graph->stock = stock;
    /* Listed before the GIL is released, since another thread may work on the same capture. */
    graph->next = graphs;
    graphs = graph;
    Py_BEGIN_ALLOW_THREADS
    ContextScope scope;
    Status status = device_enter(&scope, device->ordinal, 0);
    if (!status.code)
        status = graph_watch(capture->graph, &graph->life);
    /* If the driver refuses, the checks work all the same, and keep their slots for good. */
    (void)device_leave(&scope, status);
    Py_END_ALLOW_THREADS
    return graph;
}

static Graph *graph_with_id(cuuint64_t capture_id)
{
    Graph *graph = graphs;
    while (graph && graph->capture_id != capture_id)
        graph = graph->next;
    return graph;
}

/* Sets `found` to the graph that `stream` is capturing, or to NULL. It lasts until the GIL is next
 * released. */
static int find_graph(int ordinal, CUstream stream, bool may_add, Graph **found)
{
    Capture capture = {0};
    Status status;
    ContextScope scope;
    Py_BEGIN_ALLOW_THREADS
    status = device_enter(&scope, ordinal, 0);
    if (!status.code)
        status = capture_find(stream, &capture);
    status = device_leave(&scope, status);
    Py_END_ALLOW_THREADS
    if (status.code)
        return raise_driver_error(status, ordinal);
    *found = capture.id ? graph_with_id(capture.id) : NULL;
    if (*found || !capture.id || !may_add)
        return 0;
    if (!add_graph(scope.device, &capture))
        return -1;
    *found = graph_with_id(capture.id);
    return 0;
}

int graphs_add_check(Device *device, CUstream stream, Subject *subject, CheckLaunch *launch)
{
    Stock *stock = find_stock(device);
    GraphSlot *slot = stock ? take_slot(stock) : NULL;
    Graph *graph = NULL;
    if (slot && find_graph(device->ordinal, stream, true, &graph) == 0 && !graph)
        raise_driver_error(
            (Status){CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "cuStreamGetCaptureInfo"},
            device->ordinal);
    if (!graph) {
        if (slot)
            put_back(stock, slot);
        subject_clear(subject);
        return -1;
    }
    slot->subject = *subject;
    slot->subject.thread = 0;
    slot->stream = stream;
    choose_meeting(graph, slot);
    slot->next = graph->slots;
    graph->slots = slot;
    stock->slots_in_use++;

    launch->verdict = slot->verdict_on_device;
    launch->alarm = device_address(device, &device->pinned->replay_failed);
    launch->ticket = 0;
    launch->slot = slot->meeting;
    return 0;
}

static int report_failures(const Graph *graph)
{
    for (GraphSlot *slot = graph->slots; slot; slot = slot->next) {
        slot->subject.graph = graph->notes;
        if (verdict_report(slot->verdict, &slot->subject) < 0)
            return -1;
    }
    return 0;
}

static int collect_stock(const Stock *stock)
{
    if (!stock->slots_in_use)
        return 0;
    u64 *alarm = &stock->device->pinned->replay_failed;
    /* A fault may have lost the alarm, which no fence follows. */
    if (!__atomic_load_n(alarm, __ATOMIC_ACQUIRE) && !sticky_error_seen)
        return 0;
    /* Cleared first: a replay that fails during the walk sets it again. */
    (void)__atomic_exchange_n(alarm, 0, __ATOMIC_SEQ_CST);
    for (const Graph *graph = graphs; graph; graph = graph->next) {
        if (graph->stock == stock && report_failures(graph) < 0) {
            __atomic_store_n(alarm, 1, __ATOMIC_RELEASE);
            return -1;
        }
    }
    return 0;
}

/* Dropping a reference can run Python code, and so other threads: the graph must be unlisted. */
static void free_graph(Graph *graph)
{
    while (graph->slots) {
        GraphSlot *slot = graph->slots;
        graph->slots = slot->next;
        subject_clear(&slot->subject);
        graph->stock->slots_in_use--;
        put_back(graph->stock, slot);
    }
    Py_XDECREF(graph->notes);
    free(graph);
}

static int free_destroyed_graphs(void)
{
    lives_collected = graph_lives_ended;
    Graph *destroyed = NULL;
    int result = 0;
    for (Graph **link = &graphs; *link && result == 0;) {
        Graph *graph = *link;
        if (!graph->life.is_over) {
            link = &graph->next;
            continue;
        }
        result = report_failures(graph);
        if (result < 0) {
            lives_collected--; /* so that the next collection looks again */
        } else {
            *link = graph->next;
            graph->next = destroyed;
            destroyed = graph;
        }
    }
    while (destroyed) {
        Graph *graph = destroyed;
        destroyed = graph->next;
        free_graph(graph);
    }
    return result;
}

int graphs_collect(void)
{
    for (const Stock *stock = stocks; stock; stock = stock->next) {
        if (collect_stock(stock) < 0)
            return -1;
    }
    return lives_collected != graph_lives_ended ? free_destroyed_graphs() : 0;
}

bool graphs_have_failures(void)
{
    for (const Stock *stock = stocks; stock; stock = stock->next) {
        if (stock->slots_in_use &&
            __atomic_load_n(&stock->device->pinned->replay_failed, __ATOMIC_ACQUIRE))
            return true;
    }
    return false;
}

DeviceSet graphs_exposed_devices(void)
{
    DeviceSet devices = 0;
    for (const Graph *graph = graphs; graph; graph = graph->next) {
        for (const GraphSlot *slot = graph->slots; slot; slot = slot->next) {
            if (verdict_exposes_bad_values(slot->verdict, &slot->subject))
                devices |= device_bit(slot->subject.device);
        }
    }
    return devices;
}

void graphs_after_fork(void)
{
    /* The parent's graphs are the parent's, and its pinned memory is not mapped here. */
    stocks = NULL;
    graphs = NULL;
}

/* The ordinals of the devices whose live graphs hold checks. */
static PyObject *devices_with_graphs(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    DeviceSet devices = 0;
    for (const Stock *stock = stocks; stock; stock = stock->next)
        devices |= stock->slots_in_use ? device_bit(stock->device->ordinal) : 0;
    return devices_to_python(&devices);
}

/* graph_notes(ordinal, stream, blank) -> the notes on the graph that the stream is capturing, or
 * None. A graph that has none yet takes `blank`. They come back as BadValue.graph. */
static PyObject *graph_notes(PyObject *Py_UNUSED(module), PyObject *args)
{
    int ordinal = 0;
    unsigned long long stream = 0;
    PyObject *blank = NULL;
    Graph *graph = NULL;
    if (!PyArg_ParseTuple(args, "iKO", &ordinal, &stream, &blank) || graphs_collect() < 0 ||
        find_graph(ordinal, (CUstream)(uintptr_t)stream, blank != Py_None, &graph) < 0)
        return NULL;
    if (graph && !graph->notes && blank != Py_None)
        graph->notes = Py_NewRef(blank);
    return Py_NewRef(graph && graph->notes ? graph->notes : Py_None);
}

static Status poll_event(void *event)
{
    return CU(cuEventQuery, event);
}

/* wait_for_event(ordinal, event). Unlike the driver's own wait, Ctrl-C ends it. */
static PyObject *wait_for_event(PyObject *Py_UNUSED(module), PyObject *args)
{
    int ordinal = 0;
    unsigned long long event = 0;
    if (!PyArg_ParseTuple(args, "iK", &ordinal, &event) ||
        wait_until(ordinal, poll_event, (void *)(uintptr_t)event, WAIT_FOREVER) < 0)
        return NULL;
    Py_RETURN_NONE;
}

PyMethodDef graphs_methods[] = {
    {"devices_with_graphs", devices_with_graphs, METH_NOARGS, NULL},
    {"graph_notes", graph_notes, METH_VARARGS, NULL},
    {"wait_for_event", wait_for_event, METH_VARARGS, NULL},
    {0},
};
