#include "capture.h"

#include <algorithm>
#include <set>
#include <utility>

namespace sim
{

size_t open_captures = 0;
std::vector<uint64_t> &released_steps = *new std::vector<uint64_t>;

namespace
{

auto &captures = *new std::vector<Capture *>;

Capture *find_capture(uint64_t id)
{
    for (Capture *capture : captures) {
        if (capture->id == id) {
            return capture;
        }
    }
    return nullptr;
}

// Whether all that any stream has captured comes before the end of the origin.
bool is_joined(Capture &capture)
{
    std::set<const GraphNode *> reached;
    for (Edges ahead = capture.tails[capture.origin]; !ahead.empty();) {
        const GraphNode *node = ahead.back().from;
        ahead.pop_back();
        if (reached.insert(node).second) {
            ahead.insert(ahead.end(), node->edges.begin(), node->edges.end());
        }
    }
    for (const auto &[stream, tail] : capture.tails) {
        for (const Edge &edge : tail) {
            if (reached.count(edge.from) == 0) {
                return false;
            }
        }
    }
    return true;
}

void close(Capture *capture, bool keeps_graph)
{
    for (Device *device : state.visible) {
        for (Stream *stream : device->streams) {
            if (stream->capture == capture) {
                stream->capture = nullptr;
            }
        }
    }
    if (capture->owns_graph && !keeps_graph) {
        destroy_graph(capture->graph);
    }
    captures.erase(std::find(captures.begin(), captures.end(), capture));
    open_captures--;
    delete capture;
}

void extend(Edges &tail, const Edges &edges)
{
    for (const Edge &edge : edges) {
        if (std::find(tail.begin(), tail.end(), edge) == tail.end()) {
            tail.push_back(edge);
        }
    }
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

} // namespace

CUresult begin_capture(Stream &stream, int mode, Graph *existing)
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
    Graph *graph = existing != nullptr ? existing : create_graph();
    if (graph == nullptr) {
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    stream.capture = new Capture{++last_id,
                                 static_cast<CUstreamCaptureMode>(mode),
                                 pthread_self(),
                                 &stream,
                                 graph,
                                 existing == nullptr,
                                 false,
                                 {},
                                 {}};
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
    const bool succeeds = !spoiled && is_joined(*capture);
    *graph = succeeds ? capture->graph : nullptr;
    close(capture, succeeds);
    if (succeeds) {
        return CUDA_SUCCESS;
    }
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
            close(capture, false);
        }
    }
}

void add_node(Stream &stream, Node node)
{
    Edges &tail = stream.capture->tails[&stream];
    const bool is_step = node.step != nullptr;
    GraphNode *added = add_graph_node(*stream.capture->graph, std::move(node));
    if (added == nullptr) {
        stream.capture->spoiled = true;
    } else if (!is_step) {
        added->edges = std::exchange(tail, {{added, {}}});
    }
}

CUresult update_tail(Stream &stream, const Edges &edges, unsigned flags)
{
    if (stream.capture == nullptr) {
        return CUDA_ERROR_ILLEGAL_STATE;
    }
    TRY(refuse_use(stream));
    for (const Edge &edge : edges) {
        if (edge.from == nullptr || edge.from->owner != stream.capture->graph) {
            return CUDA_ERROR_INVALID_VALUE;
        }
    }
    Edges &tail = stream.capture->tails[&stream];
    if (flags == CU_STREAM_SET_CAPTURE_DEPENDENCIES) {
        tail.clear();
    }
    extend(tail, edges);
    return CUDA_SUCCESS;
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
    event.position = stream.capture->recorded.size();
    stream.capture->recorded.push_back(stream.capture->tails[&stream]);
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
    } else if (stream.capture != capture) {
        spoil(*stream.capture, CUDA_SUCCESS);
        return spoil(*capture, CUDA_ERROR_STREAM_CAPTURE_MERGE);
    }
    extend(capture->tails[&stream], capture->recorded[event.position]);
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

} // namespace sim
