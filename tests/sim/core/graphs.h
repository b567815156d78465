// Graphs and executables: their nodes and edges, and copying, updating and replaying them.
#pragma once

#include <memory>
#include <string>

#include "launches.h"
#include "user_objects.h"

namespace sim
{

struct Graph;
struct GraphNode;
struct Schedule;

// What a node does.
struct Node {
    Launch kind;
    std::string name;
    std::shared_ptr<const Work> work;
    Item marker;
    // Layer 3's number for a Python callable. Such a node has no edges, and no call shows it.
    std::shared_ptr<const uint64_t> step;
};

struct Edge {
    GraphNode *from;
    CUgraphEdgeData data;
};

using Edges = std::vector<Edge>;

bool operator==(const Edge &one, const Edge &other);
Edges edges_from(const CUgraphNode *nodes, const CUgraphEdgeData *data, size_t count);

struct GraphNode {
    bool alive;
    Graph *owner;
    const GraphNode *original; // that it is a copy of. It may be gone
    Node contents;
    Graph *child; // its own copy, or null
    Edges edges;  // into it
};

// A cudaGraph_t or a cudaGraphExec_t.
struct Graph {
    bool alive;
    std::vector<GraphNode *> nodes; // oldest first
    std::vector<UserReference> user_objects;

    // An executable's.
    std::shared_ptr<const Schedule> schedule;
    Stream *last_stream; // where its last replay ends, or null
    uint64_t last_position;
};

// These three give null for want of room, or for a stale handle.
Graph *create_graph();
Graph *find_graph(const void *handle);
GraphNode *find_node(const void *handle);

CUresult clone_graph(const void *handle, Graph **clone);
CUresult destroy_graph(const void *handle);
CUresult retain_in_graph(const void *handle, const void *object, unsigned count, unsigned flags);

CUgraphNodeType type_of(const GraphNode &node);
CUresult list_nodes(const void *handle, CUgraphNode *nodes, size_t *count);
GraphNode *add_graph_node(Graph &graph, Node contents);
CUresult add_kernel(const void *handle, const Edges &edges, const CUDA_KERNEL_NODE_PARAMS &kernel,
                    GraphNode **added);
CUresult add_child(const void *handle, const Edges &edges, const void *child, GraphNode **added);
void destroy_node(GraphNode &node);
CUresult add_edge(const void *handle, GraphNode *to, const Edge &edge);
CUresult remove_edge(const void *handle, GraphNode *to, const Edge &edge);

// In executables.cpp.
CUresult instantiate(const void *handle, Graph **executable);
CUresult update_executable(const void *handle, const void *graph,
                           CUgraphExecUpdateResultInfo *outcome);
CUresult update_child(const void *handle, const void *node, const void *child);
CUresult replay(const void *handle, Stream &stream, const char *name);

// Layer 3's callable for replays.
extern void (*run_step)(uint64_t step);

// The stream has just faulted. If that was inside a replay, every node runs that is at most
// `allowance` nodes past the fault, as do the branches that do not wait for it. Returns what is
// left of the allowance for the work behind the replay.
int64_t overshoot_replay(Stream &stream, int64_t allowance);

} // namespace sim
