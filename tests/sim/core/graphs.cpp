#include "graphs.h"

#include <algorithm>
#include <cstring>
#include <unordered_map>

#include "modules.h"
#include "pool.h"

namespace sim
{

namespace
{

auto &graphs = *new Pool<Graph, 1U << 20U>;
auto &graph_nodes = *new Pool<GraphNode, 1U << 24U>;

void release(GraphNode *node)
{
    if (node->child != nullptr) {
        destroy_graph(node->child);
    }
    *node = {};
    graph_nodes.give_back(node);
}

bool belongs(const GraphNode *node, const void *graph)
{
    return node != nullptr && node->owner == graph;
}

CUresult add_after(const void *handle, const Edges &edges, Node contents, GraphNode **added)
{
    Graph *graph = graphs.find(handle);
    const auto is_foreign = [&](const Edge &edge) { return !belongs(edge.from, graph); };
    if (graph == nullptr || added == nullptr ||
        std::any_of(edges.begin(), edges.end(), is_foreign)) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    *added = add_graph_node(*graph, std::move(contents));
    if (*added == nullptr) {
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    (*added)->edges = edges;
    return CUDA_SUCCESS;
}

} // namespace

bool operator==(const Edge &one, const Edge &other)
{
    return one.from == other.from && memcmp(&one.data, &other.data, sizeof one.data) == 0;
}

Edges edges_from(const CUgraphNode *nodes, const CUgraphEdgeData *data, size_t count)
{
    Edges edges;
    for (size_t index = 0; index < count; index++) {
        edges.push_back(
            {find_node(nodes[index]), data != nullptr ? data[index] : CUgraphEdgeData{}});
    }
    return edges;
}

Graph *create_graph()
{
    return graphs.take();
}

Graph *find_graph(const void *handle)
{
    return graphs.find(handle);
}

GraphNode *find_node(const void *handle)
{
    return graph_nodes.find(handle);
}

CUresult clone_graph(const void *handle, Graph **clone)
{
    const Graph *graph = graphs.find(handle);
    if (graph == nullptr || clone == nullptr) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    *clone = graphs.take();
    if (*clone == nullptr) {
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    (*clone)->user_objects = graph->user_objects;
    std::unordered_map<const GraphNode *, GraphNode *> copies;
    for (const GraphNode *node : graph->nodes) {
        GraphNode *copy = copies[node] = add_graph_node(**clone, node->contents);
        if (copy == nullptr) {
            return CUDA_ERROR_OUT_OF_MEMORY;
        }
        copy->original = node;
        copy->edges = node->edges;
        if (node->child != nullptr) {
            TRY(clone_graph(node->child, &copy->child));
        }
    }
    for (GraphNode *copy : (*clone)->nodes) {
        for (Edge &edge : copy->edges) {
            edge.from = copies[edge.from];
        }
    }
    return CUDA_SUCCESS;
}

CUresult destroy_graph(const void *handle)
{
    Graph *graph = graphs.find(handle);
    if (graph == nullptr) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    std::for_each(graph->nodes.begin(), graph->nodes.end(), release);
    *graph = {};
    graphs.give_back(graph);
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

CUgraphNodeType type_of(const GraphNode &node)
{
    if (node.child != nullptr) {
        return CU_GRAPH_NODE_TYPE_GRAPH;
    }
    if (node.contents.marker.kind == Item::Kind::marker) {
        return CU_GRAPH_NODE_TYPE_BATCH_MEM_OP;
    }
    if (node.contents.kind == Launch::copy) {
        return CU_GRAPH_NODE_TYPE_MEMCPY;
    }
    return node.contents.kind == Launch::memset ? CU_GRAPH_NODE_TYPE_MEMSET
                                                : CU_GRAPH_NODE_TYPE_KERNEL;
}

CUresult list_nodes(const void *handle, CUgraphNode *nodes, size_t *count)
{
    const Graph *graph = graphs.find(handle);
    if (graph == nullptr || count == nullptr) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    size_t listed = 0;
    for (GraphNode *node : graph->nodes) {
        if (node->contents.step != nullptr || (nodes != nullptr && listed == *count)) {
            continue;
        }
        if (nodes != nullptr) {
            nodes[listed] = reinterpret_cast<CUgraphNode>(node);
        }
        listed++;
    }
    *count = listed;
    return CUDA_SUCCESS;
}

GraphNode *add_graph_node(Graph &graph, Node contents)
{
    GraphNode *node = graph_nodes.take();
    if (node != nullptr) {
        node->owner = &graph;
        node->contents = std::move(contents);
        graph.nodes.push_back(node);
    }
    return node;
}

CUresult add_kernel(const void *handle, const Edges &edges, const CUDA_KERNEL_NODE_PARAMS &kernel,
                    GraphNode **added)
{
    const Function *function = find_function(kernel.func);
    if (function == nullptr || kernel.gridDimX * kernel.gridDimY * kernel.gridDimZ == 0 ||
        kernel.blockDimX * kernel.blockDimY * kernel.blockDimZ == 0) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    // The interpreter translates a kernel at its first launch.
    if ((function->host_twin == nullptr && function->program == nullptr) ||
        kernel.kernelParams == nullptr) {
        return CUDA_ERROR_NOT_SUPPORTED;
    }
    auto work = std::make_shared<Work>();
    work->function = function;
    work->grid = {kernel.gridDimX, kernel.gridDimY, kernel.gridDimZ};
    work->block = {kernel.blockDimX, kernel.blockDimY, kernel.blockDimZ};
    work->shared_bytes = kernel.sharedMemBytes;
    work->data.resize(function->ptx->parameter_bytes);
    void **value = kernel.kernelParams;
    for (const ptx::Variable *parameter : function->ptx->parameters) {
        memcpy(&work->data[parameter->offset], *value++, parameter->bytes);
    }
    const Launch kind = function->is_own ? Launch::own_kernel : Launch::kernel;
    return add_after(handle, edges, {kind, function->name, work, {}, {}}, added);
}

CUresult add_child(const void *handle, const Edges &edges, const void *child, GraphNode **added)
{
    Graph *copy = nullptr;
    TRY(clone_graph(child, &copy));
    if (const CUresult failure = add_after(handle, edges, {}, added)) {
        destroy_graph(copy);
        return failure;
    }
    (*added)->child = copy;
    return CUDA_SUCCESS;
}

void destroy_node(GraphNode &node)
{
    std::vector<GraphNode *> &nodes = node.owner->nodes;
    nodes.erase(std::find(nodes.begin(), nodes.end(), &node));
    for (GraphNode *other : nodes) {
        const auto is_from_it = [&](const Edge &edge) { return edge.from == &node; };
        other->edges.erase(std::remove_if(other->edges.begin(), other->edges.end(), is_from_it),
                           other->edges.end());
    }
    release(&node);
}

CUresult add_edge(const void *handle, GraphNode *to, const Edge &edge)
{
    if (!belongs(to, handle) || !belongs(edge.from, handle) || to == edge.from ||
        std::find(to->edges.begin(), to->edges.end(), edge) != to->edges.end() ||
        (edge.data.from_port != 0 && type_of(*edge.from) != CU_GRAPH_NODE_TYPE_KERNEL)) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    to->edges.push_back(edge);
    return CUDA_SUCCESS;
}

CUresult remove_edge(const void *handle, GraphNode *to, const Edge &edge)
{
    if (!belongs(to, handle)) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    const auto found = std::find(to->edges.begin(), to->edges.end(), edge);
    if (found == to->edges.end()) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    to->edges.erase(found);
    return CUDA_SUCCESS;
}

} // namespace sim
