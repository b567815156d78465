// Capture, graphs and user objects.
#include <algorithm>

#include "../core/capture.h"
#include "../core/modules.h"
#include "driver.h"

using namespace sim;

// Functions are defined under their exported names, whichever form the header prefers.
#undef cuGraphAddDependencies
#undef cuGraphNodeGetDependencies
#undef cuGraphRemoveDependencies
#undef cuStreamGetCaptureInfo_v2
#undef cuStreamUpdateCaptureDependencies

#define STREAM_CALL(handle)                                                                        \
    DRIVER_CALL(context);                                                                          \
    Stream *stream = nullptr;                                                                      \
    TRY(find_stream(handle, &stream))

#define NODE_CALL(handle)                                                                          \
    DRIVER_CALL(init);                                                                             \
    GraphNode *node = find_node(handle);                                                           \
    TRY(node == nullptr ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS)

namespace
{

bool loses_data(const Edges &edges, const void *nodes, const void *data)
{
    const auto has_data = [](const Edge &edge) { return !(edge == Edge{edge.from, {}}); };
    return nodes != nullptr && data == nullptr && std::any_of(edges.begin(), edges.end(), has_data);
}

CUresult capture_info(const Stream &stream, CUstreamCaptureStatus *status, cuuint64_t *id,
                      CUgraph *graph, const CUgraphNode **nodes, const CUgraphEdgeData **data,
                      size_t *count)
{
    static thread_local std::vector<CUgraphNode> node_list;
    static thread_local std::vector<CUgraphEdgeData> data_list;
    TRY(capture_status(stream, status));
    if (*status != CU_STREAM_CAPTURE_STATUS_ACTIVE) {
        return CUDA_SUCCESS;
    }
    const Edges &tail = stream.capture->tails[&stream];
    if (loses_data(tail, nodes, data)) {
        return CUDA_ERROR_LOSSY_QUERY;
    }
    node_list.clear();
    data_list.clear();
    for (const Edge &edge : tail) {
        node_list.push_back(reinterpret_cast<CUgraphNode>(edge.from));
        data_list.push_back(edge.data);
    }
    put(id, stream.capture->id); // any of these may be null
    put_handle(graph, stream.capture->graph);
    put(nodes, node_list.data());
    put(data, data_list.data());
    put(count, tail.size());
    return CUDA_SUCCESS;
}

CUresult put_edges(const Edges &edges, CUgraphNode *nodes, CUgraphEdgeData *data, size_t *count)
{
    if (loses_data(edges, nodes, data)) {
        return CUDA_ERROR_LOSSY_QUERY;
    }
    const size_t given = nodes != nullptr ? std::min(*count, edges.size()) : 0;
    for (size_t index = 0; index < given; index++) {
        put_handle(nodes + index, edges[index].from);
        put(data != nullptr ? data + index : nullptr, edges[index].data);
    }
    return put(count, nodes != nullptr ? given : edges.size());
}

CUresult change_edges(CUresult (*change)(const void *, GraphNode *, const Edge &), CUgraph graph,
                      const CUgraphNode *from, const CUgraphNode *to, const CUgraphEdgeData *data,
                      size_t count)
{
    const Edges edges = edges_from(from, data, count);
    for (size_t index = 0; index < count; index++) {
        TRY(change(graph, find_node(to[index]), edges[index]));
    }
    return CUDA_SUCCESS;
}

} // namespace

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus *status)
{
    STREAM_CALL(handle);
    return capture_status(*stream, status);
}

extern "C" CUresult cuStreamGetCaptureInfo_v2(CUstream handle, CUstreamCaptureStatus *status,
                                              cuuint64_t *id, CUgraph *graph,
                                              const CUgraphNode **nodes, size_t *count)
{
    STREAM_CALL(handle);
    return capture_info(*stream, status, id, graph, nodes, nullptr, count);
}

SINCE(12030, cuStreamGetCaptureInfo_v3)
CUresult since::cuStreamGetCaptureInfo_v3(CUstream handle, CUstreamCaptureStatus *status,
                                          cuuint64_t *id, CUgraph *graph, const CUgraphNode **nodes,
                                          const CUgraphEdgeData **data, size_t *count)
{
    STREAM_CALL(handle);
    return capture_info(*stream, status, id, graph, nodes, data, count);
}

extern "C" CUresult cuStreamUpdateCaptureDependencies(CUstream handle, CUgraphNode *nodes,
                                                      size_t count, unsigned flags)
{
    STREAM_CALL(handle);
    return update_tail(*stream, edges_from(nodes, nullptr, count), flags);
}

SINCE(12030, cuStreamUpdateCaptureDependencies_v2)
CUresult since::cuStreamUpdateCaptureDependencies_v2(CUstream handle, CUgraphNode *nodes,
                                                     const CUgraphEdgeData *data, size_t count,
                                                     unsigned flags)
{
    STREAM_CALL(handle);
    return update_tail(*stream, edges_from(nodes, data, count), flags);
}

SINCE(12030, cuStreamBeginCaptureToGraph)
CUresult since::cuStreamBeginCaptureToGraph(CUstream handle, CUgraph graph,
                                            const CUgraphNode *nodes, const CUgraphEdgeData *data,
                                            size_t count, CUstreamCaptureMode mode)
{
    STREAM_CALL(handle);
    Graph *existing = find_graph(graph);
    TRY(existing != nullptr ? begin_capture(*stream, mode, existing) : CUDA_ERROR_INVALID_VALUE);
    return update_tail(*stream, edges_from(nodes, data, count), 0);
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
    DRIVER_CALL(init);
    return exchange_capture_mode(reinterpret_cast<int *>(mode));
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode)
{
    STREAM_CALL(handle);
    return begin_capture(*stream, mode);
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph *graph)
{
    STREAM_CALL(handle);
    TRY(put(graph, nullptr));
    return end_capture(*stream, reinterpret_cast<Graph **>(graph));
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph,
                                     unsigned long long /*flags*/)
{
    DRIVER_CALL(live_context);
    return instantiate(graph, reinterpret_cast<Graph **>(executable));
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream handle)
{
    STREAM_CALL(handle);
    return replay(executable, *stream, site.name);
}

CUresult cuGraphDestroy(CUgraph graph)
{
    DRIVER_CALL(init);
    return destroy_graph(graph);
}

CUresult cuGraphExecDestroy(CUgraphExec executable)
{
    DRIVER_CALL(init);
    return destroy_graph(executable);
}

CUresult cuUserObjectCreate(CUuserObject *object, void *subject, CUhostFn destroy, unsigned count,
                            unsigned flags)
{
    DRIVER_CALL(init);
    return create_user_object(reinterpret_cast<void **>(object), subject, destroy, count, flags);
}

CUresult cuUserObjectRelease(CUuserObject object, unsigned count)
{
    DRIVER_CALL(init);
    return release_user_object(object, count);
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned count, unsigned flags)
{
    DRIVER_CALL(init);
    return retain_in_graph(graph, object, count, flags);
}

CUresult cuGraphCreate(CUgraph *graph, unsigned /*flags*/)
{
    DRIVER_CALL(init);
    return put_handle(graph, create_graph());
}

CUresult cuGraphClone(CUgraph *clone, CUgraph graph)
{
    DRIVER_CALL(init);
    return clone_graph(graph, reinterpret_cast<Graph **>(clone));
}

// Without SINCE, which would leave its address with no exported name.
CUresult cuGraphExecUpdate_v2(CUgraphExec executable, CUgraph graph,
                              CUgraphExecUpdateResultInfo *outcome)
{
    DRIVER_CALL(live_context);
    return update_executable(executable, graph, outcome);
}

CUresult cuGraphExecChildGraphNodeSetParams(CUgraphExec executable, CUgraphNode node, CUgraph child)
{
    DRIVER_CALL(live_context);
    return update_child(executable, node, child);
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode *nodes, size_t *count)
{
    DRIVER_CALL(init);
    return list_nodes(graph, nodes, count);
}

CUresult cuGraphNodeGetType(CUgraphNode handle, CUgraphNodeType *type)
{
    NODE_CALL(handle);
    return put(type, type_of(*node));
}

// Only the function is given, and only for a kernel that really runs.
SINCE(12000, cuGraphKernelNodeGetParams_v2)
CUresult since::cuGraphKernelNodeGetParams_v2(CUgraphNode handle, CUDA_KERNEL_NODE_PARAMS *kernel)
{
    NODE_CALL(handle);
    TRY(type_of(*node) == CU_GRAPH_NODE_TYPE_KERNEL ? put(kernel, CUDA_KERNEL_NODE_PARAMS{})
                                                    : CUDA_ERROR_INVALID_VALUE);
    const Work *work = node->contents.work.get();
    const bool runs = work != nullptr && work->kind == Work::Kind::kernel;
    return put_handle(&kernel->func, runs ? const_cast<Function *>(work->function) : nullptr);
}

// Only for a kernel that has PTX, and that takes its parameters one by one.
SINCE(12000, cuGraphAddKernelNode_v2)
CUresult since::cuGraphAddKernelNode_v2(CUgraphNode *added, CUgraph graph, const CUgraphNode *nodes,
                                        size_t count, const CUDA_KERNEL_NODE_PARAMS *kernel)
{
    DRIVER_CALL(live_context);
    return add_kernel(graph, edges_from(nodes, nullptr, count), *kernel,
                      reinterpret_cast<GraphNode **>(added));
}

CUresult cuGraphAddChildGraphNode(CUgraphNode *added, CUgraph graph, const CUgraphNode *nodes,
                                  size_t count, CUgraph child)
{
    DRIVER_CALL(init);
    return add_child(graph, edges_from(nodes, nullptr, count), child,
                     reinterpret_cast<GraphNode **>(added));
}

CUresult cuGraphChildGraphNodeGetGraph(CUgraphNode handle, CUgraph *graph)
{
    NODE_CALL(handle);
    return node->child != nullptr ? put_handle(graph, node->child) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGraphDestroyNode(CUgraphNode handle)
{
    NODE_CALL(handle);
    destroy_node(*node);
    return CUDA_SUCCESS;
}

extern "C" CUresult cuGraphNodeGetDependencies(CUgraphNode handle, CUgraphNode *nodes,
                                               size_t *count)
{
    NODE_CALL(handle);
    return put_edges(node->edges, nodes, nullptr, count);
}

SINCE(12030, cuGraphNodeGetDependencies_v2)
CUresult since::cuGraphNodeGetDependencies_v2(CUgraphNode handle, CUgraphNode *nodes,
                                              CUgraphEdgeData *data, size_t *count)
{
    NODE_CALL(handle);
    return put_edges(node->edges, nodes, data, count);
}

extern "C" CUresult cuGraphAddDependencies(CUgraph graph, const CUgraphNode *from,
                                           const CUgraphNode *to, size_t count)
{
    DRIVER_CALL(init);
    return change_edges(add_edge, graph, from, to, nullptr, count);
}

SINCE(12030, cuGraphAddDependencies_v2)
CUresult since::cuGraphAddDependencies_v2(CUgraph graph, const CUgraphNode *from,
                                          const CUgraphNode *to, const CUgraphEdgeData *data,
                                          size_t count)
{
    DRIVER_CALL(init);
    return change_edges(add_edge, graph, from, to, data, count);
}

extern "C" CUresult cuGraphRemoveDependencies(CUgraph graph, const CUgraphNode *from,
                                              const CUgraphNode *to, size_t count)
{
    DRIVER_CALL(init);
    return change_edges(remove_edge, graph, from, to, nullptr, count);
}

SINCE(12030, cuGraphRemoveDependencies_v2)
CUresult since::cuGraphRemoveDependencies_v2(CUgraph graph, const CUgraphNode *from,
                                             const CUgraphNode *to, const CUgraphEdgeData *data,
                                             size_t count)
{
    DRIVER_CALL(init);
    return change_edges(remove_edge, graph, from, to, data, count);
}
