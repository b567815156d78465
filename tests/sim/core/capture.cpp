#include "capture.h"

#include <algorithm>
#include <utility>

#include "modules.h"
#include "pool.h"

namespace sim
{

size_t open_captures = 0;
void (*run_step)(uint64_t step) = nullptr;
std::vector<uint64_t> &released_steps = *new std::vector<uint64_t>;

namespace
{

auto &captures = *new std::vector<Capture *>;
auto &graphs = *new Pool<Graph, 1U << 20U>;

Capture *find_capture(uint64_t id)
{
    for (Capture *capture : captures) {
        if (capture->id == id) {
            return capture;
        }
    }
    return nullptr;
}

// Returns whether every stream that forked from the origin has joined it again.
bool close(Capture *capture)
{
    bool joined = true;
    for (Device *device : state.visible) {
        for (Stream *stream : device->streams) {
            if (stream->capture == capture) {
                joined &= stream == capture->origin || !stream->unjoined;
                stream->capture = nullptr;
            }
        }
    }
    captures.erase(std::find(captures.begin(), captures.end(), capture));
    open_captures--;
    delete capture;
    return joined;
}

// The capture, on a blocking stream, that a use of this stream would implicitly wait for.
Capture *implied_capture(const Stream &stream)
{
    if (&stream == stream.device->legacy) {
        for (const Stream *other : stream.device->blocking_streams) {
            if (other->capture != nullptr) {
                return other->capture;
            }
        }
    }
    return nullptr;
}

CUresult spoil_captures_on(const Device &device)
{
    CUresult result = CUDA_SUCCESS;
    for (Capture *capture : captures) {
        if (capture->origin->device == &device) {
            result = spoil(*capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
        }
    }
    return result;
}

void replay_node(const Node &node, Stream &stream)
{
    if (node.step != nullptr) {
        const Unlock unlock;
        run_step(*node.step);
    } else if (node.marker.kind == Item::Kind::marker) {
        enqueue(stream, node.marker);
    } else if (const CUresult fault = take_expected_assert(node.kind, node.name.c_str())) {
        enqueue(stream, {Item::Kind::launch, fault, nullptr, 0, 0});
    } else if (node.work != nullptr) {
        if (node.work->kind == Work::Kind::kernel && !node.work->function->alive) {
            enqueue(stream, {Item::Kind::launch, CUDA_ERROR_INVALID_PC, nullptr, 0, 0});
            return;
        }
        Work *work = new_work(node.work->kind);
        *work = *node.work;
        enqueue(stream, {Item::Kind::launch, CUDA_SUCCESS, work, 0, 0});
    }
}

} // namespace

CUresult begin_capture(Stream &stream, int mode)
{
    static uint64_t last_id = 0;
    if (mode < CU_STREAM_CAPTURE_MODE_GLOBAL || mode > CU_STREAM_CAPTURE_MODE_RELAXED) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    if (&stream == stream.device->legacy) {
        return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    }
    if (stream.capture != nullptr) {
        return CUDA_ERROR_ILLEGAL_STATE;
    }
    Graph *graph = graphs.take();
    if (graph == nullptr) {
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    graph->device = stream.device;
    stream.capture = new Capture{
        ++last_id, static_cast<CUstreamCaptureMode>(mode), pthread_self(), &stream, graph, false};
    captures.push_back(stream.capture);
    open_captures++;
    return CUDA_SUCCESS;
}

CUresult end_capture(Stream &stream, Graph **graph)
{
    Capture *capture = stream.capture;
    if (capture == nullptr) {
        return CUDA_ERROR_ILLEGAL_STATE;
    }
    if (capture->origin != &stream) {
        return spoil(*capture, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
    }
    if (capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED &&
        pthread_equal(capture->owner, pthread_self()) == 0) {
        return spoil(*capture, CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
    }
    const bool spoiled = capture->spoiled;
    *graph = capture->graph;
    if (const bool joined = close(capture); joined && !spoiled) {
        return CUDA_SUCCESS;
    }
    destroy_graph(std::exchange(*graph, nullptr));
    return spoiled ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
}

CUresult capture_status(const Stream &stream, CUstreamCaptureStatus *status)
{
    if (status == nullptr) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    if (stream.capture == nullptr) {
        *status = CU_STREAM_CAPTURE_STATUS_NONE;
        return implied_capture(stream) == nullptr ? CUDA_SUCCESS
                                                  : CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
    }
    *status = stream.capture->spoiled ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                      : CU_STREAM_CAPTURE_STATUS_ACTIVE;
    return CUDA_SUCCESS;
}

CUresult exchange_capture_mode(int *mode)
{
    if (mode == nullptr || *mode < CU_STREAM_CAPTURE_MODE_GLOBAL ||
        *mode > CU_STREAM_CAPTURE_MODE_RELAXED) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    *mode = std::exchange(thread.capture_mode, static_cast<CUstreamCaptureMode>(*mode));
    return CUDA_SUCCESS;
}

void abandon_captures(Device &device)
{
    for (Capture *capture : std::vector<Capture *>(captures)) {
        if (capture->origin->device == &device) {
            destroy_graph(capture->graph);
            close(capture);
        }
    }
}

void add_node(Stream &stream, Node node)
{
    stream.unjoined |= node.step == nullptr;
    stream.captured += node.step == nullptr ? 1 : 0;
    stream.capture->graph->nodes.push_back(std::move(node));
}

void add_step(Stream &stream, uint64_t step)
{
    Node node{};
    node.step = std::shared_ptr<const uint64_t>(new uint64_t(step), [](const uint64_t *unused) {
        released_steps.push_back(*unused);
        delete unused;
    });
    add_node(stream, std::move(node));
}

void record_in_capture(Event &event, Stream &stream)
{
    event.stream = &stream;
    event.position = stream.captured;
    event.capture_id = stream.capture->id;
}

CUresult join_capture(Stream &stream, const Event &event)
{
    Capture *capture = find_capture(event.capture_id);
    if (capture == nullptr) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    if (&stream == stream.device->legacy) {
        return spoil(*capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    }
    if (stream.capture == nullptr) {
        stream.capture = capture;
        stream.unjoined = false;
    } else if (stream.capture != capture) {
        spoil(*stream.capture, CUDA_SUCCESS);
        return spoil(*capture, CUDA_ERROR_STREAM_CAPTURE_MERGE);
    }
    if (event.stream != &stream && event.position == event.stream->captured) {
        stream.unjoined |= event.stream != capture->origin && event.stream->unjoined;
        event.stream->unjoined = false;
    }
    return CUDA_SUCCESS;
}

CUresult spoil(Capture &capture, CUresult reason)
{
    capture.spoiled = true;
    return reason;
}

CUresult refuse_unsafe_call()
{
    CUresult result = CUDA_SUCCESS;
    if (thread.capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED) {
        return result;
    }
    for (Capture *capture : captures) {
        const bool forbids = pthread_equal(capture->owner, pthread_self()) != 0
                                 ? capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED
                                 : capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
                                       thread.capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
        if (forbids) {
            result = spoil(*capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
        }
    }
    return result;
}

CUresult refuse_use(Stream &stream)
{
    if (Capture *capture = implied_capture(stream)) {
        return spoil(*capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    }
    return stream.capture != nullptr && stream.capture->spoiled
               ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
               : CUDA_SUCCESS;
}

CUresult refuse_wait(Stream &stream)
{
    if (stream.capture != nullptr) {
        return spoil(*stream.capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    }
    TRY(refuse_use(stream));
    return refuse_unsafe_call();
}

CUresult refuse_wait(Device &device)
{
    TRY(spoil_captures_on(device));
    return refuse_unsafe_call();
}

CUresult refuse_load(Device &device)
{
    return state.settings.driver_version < 12030 ? spoil_captures_on(device) : CUDA_SUCCESS;
}

CUresult refuse_wait(const Event &event)
{
    if (event.capture_id == 0) {
        return refuse_unsafe_call();
    }
    Capture *capture = find_capture(event.capture_id);
    return capture != nullptr ? spoil(*capture, CUDA_ERROR_CAPTURED_EVENT)
                              : CUDA_ERROR_INVALID_VALUE;
}

Graph *find_graph(const void *handle)
{
    return graphs.find(handle);
}

CUresult instantiate(const void *handle, Graph **executable)
{
    const Graph *graph = graphs.find(handle);
    if (graph == nullptr || executable == nullptr) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    *executable = graphs.take();
    if (*executable == nullptr) {
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    **executable = *graph;
    return CUDA_SUCCESS;
}

CUresult retain_in_graph(const void *handle, const void *object, unsigned count, unsigned flags)
{
    Graph *graph = graphs.find(handle);
    const UserReference reference = find_user_object(object);
    if (graph == nullptr || reference == nullptr || count == 0 ||
        flags > CU_GRAPH_USER_OBJECT_MOVE) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    if (flags == CU_GRAPH_USER_OBJECT_MOVE) {
        TRY(release_user_object(object, count));
    }
    graph->user_objects.push_back(reference);
    return CUDA_SUCCESS;
}

CUresult destroy_graph(const void *handle)
{
    Graph *graph = graphs.find(handle);
    if (graph == nullptr) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    graph->nodes = std::vector<Node>();
    graph->user_objects.clear();
    graphs.give_back(graph);
    return CUDA_SUCCESS;
}

CUresult replay(const void *handle, Stream &stream, const char *name)
{
    const Graph *graph = graphs.find(handle);
    if (graph == nullptr) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    if (stream.capture != nullptr) {
        return spoil(*stream.capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    }
    TRY(launch(stream, Launch::graph, name));
    std::vector<UserReference> user_objects = graph->user_objects;
    // By index and by value: a step runs without the lock, so the graph may be destroyed meanwhile.
    for (size_t index = 0; index < graph->nodes.size(); index++) {
        replay_node(Node(graph->nodes[index]), stream);
    }
    // A replay holds the user objects until it is over, even if the graph is destroyed before.
    if (!user_objects.empty()) {
        Work *ending = new_work(Work::Kind::copy);
        ending->transfer = {};
        ending->user_objects = std::move(user_objects);
        enqueue(stream, {Item::Kind::launch, CUDA_SUCCESS, ending, 0, 0});
    }
    return state.launch_blocking ? wait_until(stream, stream.issued) : CUDA_SUCCESS;
}

} // namespace sim
