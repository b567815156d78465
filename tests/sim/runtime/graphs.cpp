// Capture and replay.
#include "../core/capture.h"
#include "runtime.h"

using namespace sim;

namespace
{

cudaError_t capture_info(cudaStream_t handle, cudaStreamCaptureStatus *status,
                         unsigned long long *id, cudaGraph_t *graph)
{
    return with_stream(handle, [&](Stream &stream) {
        TRY(capture_status(stream, reinterpret_cast<CUstreamCaptureStatus *>(status)));
        if (stream.capture != nullptr) {
            put_if_wanted(id, stream.capture->id);
            put_if_wanted(graph, reinterpret_cast<cudaGraph_t>(stream.capture->graph));
        }
        return CUDA_SUCCESS;
    });
}

} // namespace

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode)
{
    return with_stream(handle, [&](Stream &stream) { return begin_capture(stream, mode); });
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t *graph)
{
    return with_stream(handle, [&](Stream &stream) {
        return end_capture(stream, reinterpret_cast<Graph **>(graph));
    });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus *status)
{
    return capture_info(handle, status, nullptr, nullptr);
}

// Only the driver reports the dependencies.
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **dependencies,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData ** /*edges*/,
#endif
                                     size_t *dependency_count)
{
    put_if_wanted(dependencies, nullptr);
    put_if_wanted(dependency_count, 0);
    return capture_info(handle, status, id, graph);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode)
{
    return with_driver([&] { return exchange_capture_mode(reinterpret_cast<int *>(mode)); });
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count)
{
    return with_driver([&] { return list_nodes(graph, nodes, count); });
}

cudaError_t cudaGraphClone(cudaGraph_t *clone, cudaGraph_t graph)
{
    return with_driver([&] { return clone_graph(graph, reinterpret_cast<Graph **>(clone)); });
}

// The two APIs lay the outcome out alike.
cudaError_t cudaGraphExecUpdate(cudaGraphExec_t executable, cudaGraph_t graph,
                                cudaGraphExecUpdateResultInfo *outcome)
{
    return with_context([&] {
        return update_executable(executable, graph,
                                 reinterpret_cast<CUgraphExecUpdateResultInfo *>(outcome));
    });
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph,
                                          unsigned long long /*flags*/)
{
    return with_context([&] { return instantiate(graph, reinterpret_cast<Graph **>(executable)); });
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *executable, cudaGraph_t graph,
                                 unsigned long long flags)
{
    return cudaGraphInstantiateWithFlags(executable, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t handle)
{
    return with_stream(
        handle, [&](Stream &stream) { return replay(executable, stream, "cudaGraphLaunch"); });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph)
{
    return with_driver([&] { return destroy_graph(graph); });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable)
{
    return with_driver([&] { return destroy_graph(executable); });
}
