// Stream capture, and what it forbids.
#pragma once

#include <map>

#include "graphs.h"

namespace sim
{

struct Capture {
    uint64_t id;
    CUstreamCaptureMode mode;
    pthread_t owner;
    Stream *origin;
    Graph *graph;
    bool owns_graph;
    bool spoiled;
    std::map<const Stream *, Edges> tails; // what each stream's next node will depend on
    std::vector<Edges> recorded;           // the same for events, by their position
};

extern size_t open_captures;
// The steps that no graph refers to any more.
extern std::vector<uint64_t> &released_steps;

CUresult begin_capture(Stream &stream, int mode, Graph *existing = nullptr);
CUresult end_capture(Stream &stream, Graph **graph);
CUresult capture_status(const Stream &stream, CUstreamCaptureStatus *status);
CUresult exchange_capture_mode(int *mode);
void abandon_captures(Device &device);

void add_node(Stream &stream, Node node);
void add_step(Stream &stream, uint64_t step);
CUresult update_tail(Stream &stream, const Edges &edges, unsigned flags);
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

} // namespace sim
