/* libcuda's entry points, found at run time. Nothing here needs the GIL. */
#ifndef CUDADBG_DRIVER_H
#define CUDADBG_DRIVER_H

#include "errors.h"

#include <cuda.h>
#include <stdbool.h>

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
    X(cuGetErrorName)                                                                              \
    X(cuInit)                                                                                      \
    X(cuKernelGetName)                                                                             \
    X(cuLaunchKernel)                                                                              \
    X(cuMemGetInfo_v2)                                                                             \
    X(cuMemHostGetDevicePointer_v2)                                                                \
    X(cuMemHostRegister_v2)                                                                        \
    X(cuMemcpyDtoHAsync_v2)                                                                        \
    X(cuModuleGetFunction)                                                                         \
    X(cuModuleLoadData)                                                                            \
    X(cuPointerGetAttributes)                                                                      \
    X(cuStreamCreate)                                                                              \
    X(cuStreamIsCapturing)                                                                         \
    X(cuStreamQuery)                                                                               \
    X(cuStreamSynchronize)                                                                         \
    X(cuStreamWriteValue32_v2)                                                                     \
    X(cuThreadExchangeStreamCaptureMode)

typedef struct {
#define DECLARE(name) __typeof__(&name) name; /* NOLINT(bugprone-macro-parentheses) */
    DRIVER_FUNCTIONS(DECLARE)
#undef DECLARE
} Driver;

extern Driver driver;

/* Calls the driver and gives a Status. An entry point that an old driver lacks is NOT_FOUND. */
#define CU(name, ...)                                                                              \
    ((Status){driver.name ? (int)driver.name(__VA_ARGS__) : CUDA_ERROR_NOT_FOUND, #name})

/* Fills the table. Unless `may_load`, only if the program has loaded libcuda itself. */
bool driver_open(bool may_load);

/* Whether an error code, the driver's or the runtime's, means that the context is dead. */
bool is_sticky(int code);

void driver_after_fork(void);

#endif
