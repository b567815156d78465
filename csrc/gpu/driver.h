/* libcuda's entry points, found at run time. Nothing here needs the GIL. */
#ifndef CUDADBG_DRIVER_H
#define CUDADBG_DRIVER_H

#include "python/errors.h"

#include <cuda.h>
#include <stdatomic.h>
#include <stdbool.h>

/* Every driver since 11.3 has these, but the header of CUDA 13 declares only the forms of 12.3. */
#if CUDA_VERSION >= 13000
#undef cuGraphAddDependencies
#undef cuGraphNodeGetDependencies
#undef cuGraphRemoveDependencies
#undef cuStreamUpdateCaptureDependencies
CUresult CUDAAPI cuGraphAddDependencies(CUgraph, const CUgraphNode *, const CUgraphNode *, size_t);
CUresult CUDAAPI cuGraphNodeGetDependencies(CUgraphNode, CUgraphNode *, size_t *);
CUresult CUDAAPI cuGraphRemoveDependencies(CUgraph, const CUgraphNode *, const CUgraphNode *,
                                           size_t);
CUresult CUDAAPI cuStreamGetCaptureInfo_v2(CUstream, CUstreamCaptureStatus *, cuuint64_t *,
                                           CUgraph *, const CUgraphNode **, size_t *);
CUresult CUDAAPI cuStreamUpdateCaptureDependencies(CUstream, CUgraphNode *, size_t, unsigned);
#endif

/* Versioned names are spelled out: dlsym knows nothing of cuda.h's macros, and the bare name is
 * often an older function. */
#define DRIVER_FUNCTIONS(X)                                                                        \
    X(cuCtxGetCurrent)                                                                             \
    X(cuCtxGetDevice)                                                                              \
    X(cuCtxGetId)                                                                                  \
    X(cuCtxPopCurrent_v2)                                                                          \
    X(cuCtxPushCurrent_v2)                                                                         \
    X(cuCtxSetCurrent)                                                                             \
    X(cuCtxSynchronize)                                                                            \
    X(cuDeviceGet)                                                                                 \
    X(cuDeviceGetAttribute)                                                                        \
    X(cuDeviceGetCount)                                                                            \
    X(cuDeviceGetName)                                                                             \
    X(cuDeviceGetPCIBusId)                                                                         \
    X(cuDevicePrimaryCtxGetState)                                                                  \
    X(cuDevicePrimaryCtxRetain)                                                                    \
    X(cuDeviceTotalMem_v2)                                                                         \
    X(cuDriverGetVersion)                                                                          \
    X(cuEventCreate)                                                                               \
    X(cuEventDestroy_v2)                                                                           \
    X(cuEventQuery)                                                                                \
    X(cuEventRecord)                                                                               \
    X(cuFuncGetName)                                                                               \
    X(cuFuncGetParamInfo)                                                                          \
    X(cuGetErrorName)                                                                              \
    X(cuGraphAddDependencies)                                                                      \
    X(cuGraphAddDependencies_v2)                                                                   \
    X(cuGraphAddKernelNode_v2)                                                                     \
    X(cuGraphChildGraphNodeGetGraph)                                                               \
    X(cuGraphClone)                                                                                \
    X(cuGraphDestroy)                                                                              \
    X(cuGraphDestroyNode)                                                                          \
    X(cuGraphGetNodes)                                                                             \
    X(cuGraphKernelNodeGetParams_v2)                                                               \
    X(cuGraphNodeGetDependencies)                                                                  \
    X(cuGraphNodeGetDependencies_v2)                                                               \
    X(cuGraphNodeGetType)                                                                          \
    X(cuGraphRemoveDependencies)                                                                   \
    X(cuGraphRemoveDependencies_v2)                                                                \
    X(cuGraphRetainUserObject)                                                                     \
    X(cuInit)                                                                                      \
    X(cuKernelGetName)                                                                             \
    X(cuKernelGetParamInfo)                                                                        \
    X(cuLaunchKernel)                                                                              \
    X(cuMemGetInfo_v2)                                                                             \
    X(cuMemHostGetDevicePointer_v2)                                                                \
    X(cuMemHostRegister_v2)                                                                        \
    X(cuMemcpyDtoHAsync_v2)                                                                        \
    X(cuModuleGetFunction)                                                                         \
    X(cuModuleLoadData)                                                                            \
    X(cuPointerGetAttributes)                                                                      \
    X(cuStreamCreate)                                                                              \
    X(cuStreamGetCaptureInfo_v2)                                                                   \
    X(cuStreamGetCaptureInfo_v3)                                                                   \
    X(cuStreamGetCtx)                                                                              \
    X(cuStreamIsCapturing)                                                                         \
    X(cuStreamQuery)                                                                               \
    X(cuStreamSynchronize)                                                                         \
    X(cuStreamUpdateCaptureDependencies)                                                           \
    X(cuStreamWriteValue32_v2)                                                                     \
    X(cuThreadExchangeStreamCaptureMode)                                                           \
    X(cuUserObjectCreate)                                                                          \
    X(cuUserObjectRelease)

typedef struct {
#define DECLARE(name) __typeof__(&name) name; /* NOLINT(bugprone-macro-parentheses) */
    DRIVER_FUNCTIONS(DECLARE)
#undef DECLARE
} Driver;

extern Driver driver;

/* Calls the driver and gives a Status. An entry point that an old driver lacks is NOT_FOUND. On a
 * muted thread it calls nothing once a sticky error has been seen, and gives that error. */
#define CU(name, ...) CU_UNLESS(driver_muted_error(), name, (__VA_ARGS__))

/* The same, muted or not, for a call that puts this thread's state back. */
#define CU_RESTORE(name, ...) CU_UNLESS(0, name, (__VA_ARGS__))

#define CU_UNLESS(error, name, arguments)                                                          \
    ((Status){(error)                                                                              \
                  ?: driver.name ? driver_note((int)driver.name arguments)                         \
                                 : CUDA_ERROR_NOT_FOUND,                                           \
              #name})

/* Fills the table. Unless `may_load`, only if the program has loaded libcuda itself. */
bool driver_open(bool may_load);

/* Whether an error code, the driver's or the runtime's, means that the context is dead. */
bool is_sticky(int code);

/* The latest sticky error that any call has returned, or 0. Storing 0 forgets it. */
extern atomic_int sticky_error_seen;

/* Set while this thread is inside one of the program's own CUDA calls. PyTorch appends the driver's
 * log of failed calls to its errors, where a call of ours would look like the cause. */
extern _Thread_local bool driver_is_muted;

/* Remembers the code if it is sticky, and returns it. */
static inline int driver_note(int code)
{
    if (code && is_sticky(code))
        sticky_error_seen = code;
    return code;
}

static inline int driver_muted_error(void)
{
    int code = atomic_load_explicit(&sticky_error_seen, memory_order_relaxed);
    return code && driver_is_muted ? code : 0;
}

void driver_after_fork(void);

#endif
