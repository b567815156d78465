#include "symbols.h"
#include "graph_calls.h"

#include <fnmatch.h>
#include <string.h>

#define KERNEL(name, word, form) {name, ROLE_KERNEL, word, form, NULL}
#define CALL(name, role, word) {name, role, word, KERNEL_UNNAMED, NULL}
#define CUBLAS(pattern) {pattern, ROLE_LIBRARY, 0, KERNEL_UNNAMED, "cublasGetStream_v2"}
#define CUDNN(pattern) {pattern, ROLE_LIBRARY, 0, KERNEL_UNNAMED, "cudnnGetStream"}

static const Symbol symbols[] = {
    KERNEL("cudaLaunchKernel", 7, KERNEL_HOST_STUB),
    KERNEL("cudaLaunchCooperativeKernel", 7, KERNEL_HOST_STUB),
    KERNEL("cudaLaunchKernelExC", STREAM_IN_CONFIG, KERNEL_HOST_STUB),
    KERNEL("__cudaLaunchKernel", 7, KERNEL_HANDLE),
    KERNEL("cuLaunchKernel", 8, KERNEL_HANDLE),
    KERNEL("cuLaunchCooperativeKernel", 8, KERNEL_HANDLE),
    KERNEL("cuLaunchKernelEx", STREAM_IN_CONFIG, KERNEL_HANDLE),

    CALL("cudaGraphLaunch", ROLE_GRAPH, 1),
    CALL("cuGraphLaunch", ROLE_GRAPH, 1),
    CALL("cudaMemcpyAsync", ROLE_COPY, 4),
    CALL("cudaMemcpyPeerAsync", ROLE_COPY, 5),
    CALL("cudaMemcpy2DAsync", ROLE_COPY, 7),
    CALL("cudaMemsetAsync", ROLE_COPY, 3),

    /* These libraries launch through a private copy of the runtime. No pattern may match cuBLAS's
     * legacy functions, such as cublasSgemm, which take no handle. */
    CALL("cublasLtMatmul", ROLE_LIBRARY, 15),
    CUBLAS("cublas[SDCZ]gem[mv]_v2*"),
    CUBLAS("cublas[SDCZ]dot*_v2*"),
    CUBLAS("cublas[SDCZ]trsm_v2*"),
    CUBLAS("cublas[SDCZH]*Batched*"),
    CUBLAS("cublas[SC]gemmEx*"),
    CUBLAS("cublasHgemm"),
    CUBLAS("cublasGemm*Ex*"),
    CUBLAS("cublasDot*Ex*"),
    CUDNN("cudnnBackendExecute"),
    CUDNN("cudnnRNNForward"),
    CUDNN("cudnnRNNBackward*_v8"),
    CUDNN("cudnnConvolution*Forward"),
    CUDNN("cudnnConvolutionBackward[DFB]*"),
    CUDNN("cudnnFindConvolution*AlgorithmEx"),
    CUDNN("cudnnBatchNormalization[FB]*ward*"),
    CUDNN("cudnnCTCLoss"),
    CUDNN("cudnnCTCLoss_v8"),
    CUDNN("cudnnSpatialTf*ward"),
    CUDNN("cudnnPooling*ward"),

    CALL("ncclAllReduce", ROLE_COLLECTIVE, 6),
    CALL("ncclAllGather", ROLE_COLLECTIVE, 5),
    CALL("ncclAlltoAll", ROLE_COLLECTIVE, 5),
    CALL("ncclBcast", ROLE_COLLECTIVE, 5),
    CALL("ncclBroadcast", ROLE_COLLECTIVE, 6),
    CALL("ncclGather", ROLE_COLLECTIVE, 6),
    CALL("ncclRecv", ROLE_COLLECTIVE, 5),
    CALL("ncclReduce", ROLE_COLLECTIVE, 7),
    CALL("ncclReduceScatter", ROLE_COLLECTIVE, 6),
    CALL("ncclScatter", ROLE_COLLECTIVE, 6),
    CALL("ncclSend", ROLE_COLLECTIVE, 5),
    CALL("ncclGroupStart", ROLE_GROUP_START, 0),
    CALL("ncclGroupEnd", ROLE_GROUP_END, 0),

    CALL("cudaStreamSynchronize", ROLE_WAIT, 0),
    CALL("cudaDeviceSynchronize", ROLE_WAIT_FOR_ALL, 0),
    /* PyTorch calls it after every failure, so it shows a fault that an unlisted call has met. */
    CALL("cudaGetLastError", ROLE_LAST_ERROR, 0),
};

const Symbol *symbol_find(const char *name)
{
    if (strncmp(name, "cu", 2) != 0 && strncmp(name, "__cu", 4) != 0 &&
        strncmp(name, "nccl", 4) != 0)
        return NULL;
    for (size_t i = 0; i < sizeof symbols / sizeof *symbols; i++) {
        if (fnmatch(symbols[i].pattern, name, 0) == 0)
            return &symbols[i];
    }
    return graph_call_find(name);
}
