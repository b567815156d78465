/* The one description that every kind of array is turned into. */
#ifndef CUDADBG_VIEW_H
#define CUDADBG_VIEW_H

#include "dtypes.h"
#include "gpu/driver.h"
#include "kernels/parameters.h"

enum { VIEW_MAX_RANK = 256, ON_HOST = -1 };

typedef struct {
    u64 data; /* the address of element [0, 0, ...] */
    const Dtype *dtype;
    bool swapped; /* the bytes are in the other order; host only */
    int device;   /* ON_HOST, or a CUDA ordinal */
    CUstream stream;
    int rank;
    i64 shape[VIEW_MAX_RANK];
    i64 strides[VIEW_MAX_RANK]; /* in bytes */

    /* Set by view_measure. The elements lie in the `span` bytes from `start`. */
    u64 count, start, span;
} View;

/* Fills in the strides of a row-major array. */
void view_make_contiguous(View *view);

/* Refuses a view that no real array has: sizes that are negative or overflow, a null address. */
int view_measure(View *view);

/* Refuses a device view whose memory the driver does not know, as reading it would kill the
 * context. Needs a ContextScope but not the GIL; `*reason` is left alone if the view is sound. */
Status view_verify_on_device(const View *view, CUcontext context, const char **reason);

/* Arranges a non-empty view in memory order. Broadcast axes are dropped unless `keep_repeats`;
 * each element of the layout then stands for view->count / layout->count of them. */
int view_to_layout(const View *view, bool keep_repeats, Layout *layout);

PyObject *sizes_to_python(const i64 *sizes, int count);

#endif
