#include "capture.h"

atomic_uint graph_lives_ended;

Status capture_find(CUstream stream, Capture *capture)
{
    CUstreamCaptureStatus state = CU_STREAM_CAPTURE_STATUS_NONE;
    Status status =
        CU(cuStreamGetCaptureInfo_v2, stream, &state, &capture->id, &capture->graph, NULL, NULL);
    if (status.code || state != CU_STREAM_CAPTURE_STATUS_ACTIVE)
        *capture = (Capture){0};
    /* IMPLICIT: this is the legacy stream, and it is another that is capturing. */
    return status.code == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT ? STATUS_OK : status;
}

Status capture_tail(CUstream stream, CaptureTail *tail)
{
    CUstreamCaptureStatus state = CU_STREAM_CAPTURE_STATUS_NONE;
    const CUgraphNode *nodes = NULL;
    const CUgraphEdgeData *edges = NULL;
    size_t count = 0;
    *tail = (CaptureTail){0};
    /* Edges have had data since 12.3, and the older form fails rather than leave it out. */
    TRY(driver.cuStreamGetCaptureInfo_v3
            ? CU(cuStreamGetCaptureInfo_v3, stream, &state, NULL, NULL, &nodes, &edges, &count)
            : CU(cuStreamGetCaptureInfo_v2, stream, &state, NULL, NULL, &nodes, &count));
    if (state != CU_STREAM_CAPTURE_STATUS_ACTIVE)
        return (Status){CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "cuStreamGetCaptureInfo"};
    tail->only_node = nodes && count == 1 ? nodes[0] : NULL;
    for (size_t i = 0; edges && i < count; i++)
        tail->is_programmatic |= edges[i].type || edges[i].from_port;
    return STATUS_OK;
}

/* Runs on a thread of the driver's, which has no GIL and may make no CUDA call. */
static void CUDA_CB end_life(void *subject)
{
    GraphLife *life = subject;
    if (life->is_watched) {
        life->is_over = true; /* which lets another thread free it */
        graph_lives_ended++;
    }
}

static Status retain_life(CUgraph graph, GraphLife *life)
{
    CUuserObject object = NULL;
    TRY(CU(cuUserObjectCreate, &object, life, end_life, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC));
    Status status = CU(cuGraphRetainUserObject, graph, object, 1, 0);
    /* If the graph took no reference, the release below ends the object while the graph lives. */
    life->is_watched = !status.code;
    return first_failure(status, CU(cuUserObjectRelease, object, 1));
}

Status graph_watch(CUgraph graph, GraphLife *life)
{
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    TRY(CU(cuThreadExchangeStreamCaptureMode, &mode));
    Status status = retain_life(graph, life);
    return first_failure(status, CU_RESTORE(cuThreadExchangeStreamCaptureMode, &mode));
}
