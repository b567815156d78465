#include "capture.h"

atomic_bool graph_life_ended;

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

/* Runs on a thread of the driver's, which has no GIL and may make no CUDA call. */
static void CUDA_CB end_life(void *subject)
{
    GraphLife *life = subject;
    if (life->is_watched) {
        life->is_over = true; /* which lets another thread free it */
        graph_life_ended = true;
    }
}

Status capture_watch(const Capture *capture, GraphLife *life)
{
    CUuserObject object = NULL;
    TRY(CU(cuUserObjectCreate, &object, life, end_life, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC));
    Status status = CU(cuGraphRetainUserObject, capture->graph, object, 1, 0);
    /* If the graph took no reference, the release below ends the object while the graph lives. */
    life->is_watched = !status.code;
    return first_failure(status, CU(cuUserObjectRelease, object, 1));
}
