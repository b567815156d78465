// Stream capture, what it forbids, and replay.
#pragma once

#include <memory>
#include <string>

#include "launches.h"
#include "user_objects.h"

namespace sim
{

struct Node {
    Launch kind;
    std::string name;
    std::shared_ptr<const Work> work;
    Item marker;
    std::shared_ptr<const uint64_t> step; // layer 3's number for a Python callable
};

// A cudaGraph_t or a cudaGraphExec_t. Nodes are in the order of issue, which is a valid schedule.
struct Graph {
    bool alive;
    Device *device;
    std::vector<Node> nodes;
    std::vector<UserReference> user_objects;
};

struct Capture {
    uint64_t id;
    CUstreamCaptureMode mode;
    pthread_t owner;
    Stream *origin;
    Graph *graph;
    bool spoiled;
};

extern size_t open_captures;
// Layer 3's callable for replays, and the steps that no graph refers to any more.
extern void (*run_step)(uint64_t step);
extern std::vector<uint64_t> &released_steps;

CUresult begin_capture(Stream &stream, int mode);
CUresult end_capture(Stream &stream, Graph **graph);
CUresult capture_status(const Stream &stream, CUstreamCaptureStatus *status);
CUresult exchange_capture_mode(int *mode);
void abandon_captures(Device &device);

void add_node(Stream &stream, Node node);
void add_step(Stream &stream, uint64_t step);
void record_in_capture(Event &event, Stream &stream);
CUresult join_capture(Stream &stream, const Event &event);

// Each refusal also spoils the captures that it protects.
CUresult spoil(Capture &capture, CUresult reason);
CUresult refuse_unsafe_call();
CUresult refuse_load(Device &device);
CUresult refuse_use(Stream &stream);
CUresult refuse_wait(Stream &stream);
CUresult refuse_wait(Device &device);
CUresult refuse_wait(const Event &event);

Graph *find_graph(const void *handle);
CUresult instantiate(const void *handle, Graph **executable);
CUresult retain_in_graph(const void *handle, const void *object, unsigned count, unsigned flags);
CUresult destroy_graph(const void *handle);
CUresult replay(const void *handle, Stream &stream, const char *name);

} // namespace sim
