#include "symbols.h"
#include "graph_calls.h"

#include <fnmatch.h>
#include <string.h>

#define KERNEL(name, word, form) {name, ROLE_KERNEL, word, form, NULL, 0}
#define CALL(name, role, word) {name, role, word, KERNEL_UNNAMED, NULL, 0}
#define CUBLAS(pattern) {pattern, ROLE_LIBRARY, 0, KERNEL_UNNAMED, "cublasGetStream_v2", 0}
#define CUDNN(pattern) {pattern, ROLE_LIBRARY, 0, KERNEL_UNNAMED, "cudnnGetStream", 0}
#define CUSPARSE(pattern) {pattern, ROLE_LIBRARY, 0, KERNEL_UNNAMED, "cusparseGetStream", 0}
#define CUSOLVER(pattern, kind) {pattern, ROLE_LIBRARY, 0, KERNEL_UNNAMED, kind "GetStream", 0}

/* The same, with the words that hold their operands. A scalar such as alpha may be on the host. */
#define AT(word) (1U << (word))
#define CALL_ON(name, role, word, pointers) {name, role, word, KERNEL_UNNAMED, NULL, pointers}
#define COPY(name, word, pointers) CALL_ON(name, ROLE_COPY, word, pointers)
#define NCCL(name, word, pointers) CALL_ON(name, ROLE_COLLECTIVE, word, pointers)
#define CUBLAS_ON(pattern, pointers)                                                               \
    {pattern, ROLE_LIBRARY, 0, KERNEL_UNNAMED, "cublasGetStream_v2", pointers}
#define CUDNN_ON(pattern, pointers)                                                                \
    {pattern, ROLE_LIBRARY, 0, KERNEL_UNNAMED, "cudnnGetStream", pointers}

/* cuGetProcAddress is asked for the first name, and gives the function that has the second. */
#define BOTH_FORMS(name, role, word) CALL(name, role, word), CALL(name "_v2", role, word)

/* These match a pattern below, but run nothing on the GPU or take no handle. */
static const char *const passed_over[] = {
    "cus*[bB]uffer[sSI]*",    "cusolver*[GS]et[A-Z]*", "cusolver*Host",
    "cusparse*_numericBoost", "cusparse*Descr",        "cusparseSpGEMM_get*",
};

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
    COPY("cudaMemcpyAsync", 4, AT(0) | AT(1)),
    COPY("cudaMemcpyPeerAsync", 5, AT(0) | AT(2)),
    COPY("cudaMemcpy2DAsync", 7, AT(0) | AT(2)),
    COPY("cudaMemsetAsync", 3, AT(0)),
    CALL("cudaMemcpy", ROLE_COPY, STREAM_IS_DEFAULT),
    CALL("cudaMemcpy2D", ROLE_COPY, STREAM_IS_DEFAULT),
    CALL("cudaMemcpyPeer", ROLE_COPY, STREAM_IS_DEFAULT),
    CALL("cudaMemcpyToSymbol", ROLE_COPY, STREAM_IS_DEFAULT),
    CALL("cudaMemcpyFromSymbol", ROLE_COPY, STREAM_IS_DEFAULT),
    CALL("cudaMemset", ROLE_COPY, STREAM_IS_DEFAULT),
    COPY("cuMemcpyAsync", 3, AT(0) | AT(1)),
    CALL("cuMemcpy[DH]to[DH]Async", ROLE_COPY, 3),
    COPY("cuMemcpy[DH]to[DH]Async_v2", 3, AT(0) | AT(1)),
    COPY("cuMemsetD8Async", 3, AT(0)),
    COPY("cuMemsetD[13][62]Async", 3, AT(0)),
    CALL("cuMemcpy", ROLE_COPY, STREAM_IS_DEFAULT),
    BOTH_FORMS("cuMemcpy[DH]to[DH]", ROLE_COPY, STREAM_IS_DEFAULT),
    BOTH_FORMS("cuMemsetD8", ROLE_COPY, STREAM_IS_DEFAULT),
    BOTH_FORMS("cuMemsetD[13][62]", ROLE_COPY, STREAM_IS_DEFAULT),

    /* These libraries launch through a private copy of the runtime. No pattern may match cuBLAS's
     * legacy functions, such as cublasSgemm, which take no handle. */
    CALL_ON("cublasLtMatmul", ROLE_LIBRARY, 15, AT(3) | AT(5) | AT(8) | AT(10)),
    CUBLAS_ON("cublas[SDCZ]gemm_v2*", AT(7) | AT(9) | AT(12)),
    CUBLAS_ON("cublas[SDCZ]gemv_v2*", AT(5) | AT(7) | AT(10)),
    CUBLAS_ON("cublas[SDCZ]dot*_v2*", AT(2) | AT(4)),
    CUBLAS_ON("cublas[SDCZ]trsm_v2*", AT(8) | AT(10)),
    CUBLAS_ON("cublas[SDCZH]gemmStridedBatched*", AT(7) | AT(10) | AT(14)),
    CUBLAS("cublas[SDCZH]*Batched*"),
    CUBLAS_ON("cublas[SC]gemmEx*", AT(7) | AT(10) | AT(14)),
    CUBLAS_ON("cublasHgemm", AT(7) | AT(9) | AT(12)),
    CUBLAS_ON("cublasGemmEx*", AT(7) | AT(10) | AT(14)),
    CUBLAS_ON("cublasGemmStridedBatchedEx*", AT(7) | AT(11) | AT(16)),
    CUBLAS("cublasGemm*Ex*"),
    CUBLAS_ON("cublasDot*Ex*", AT(2) | AT(5)),
    CUDNN("cudnnBackendExecute"),
    CUDNN("cudnnRNNForward"),
    CUDNN("cudnnRNNBackward*_v8"),
    CUDNN("cudnnConvolution*Forward"),
    CUDNN("cudnnConvolutionBackward[DFB]*"),
    CUDNN("cudnnFindConvolution*AlgorithmEx"),
    CUDNN_ON("cudnnBatchNormalizationForwardInference",
             AT(5) | AT(7) | AT(9) | AT(10) | AT(11) | AT(12)),
    CUDNN_ON("cudnnBatchNormalizationForwardTrainingEx",
             AT(6) | AT(10) | AT(12) | AT(13) | AT(14) | AT(15)),
    CUDNN("cudnnBatchNormalization[FB]*ward*"),
    CUDNN("cudnnCTCLoss"),
    CUDNN("cudnnCTCLoss_v8"),
    CUDNN("cudnnSpatialTf*ward"),
    CUDNN("cudnnPooling*ward"),
    CUSPARSE("cusparse[SDCZX][bc][so][roc]*"),
    CUSPARSE("cusparse[SDCZX]g[ept]*"),
    CUSPARSE("cusparse[SDCZ]nnz*"),
    CUSPARSE("cusparseCsr2cscEx2"),
    CUSPARSE("cusparseSp[MV][MV]"),
    CUSPARSE("cusparseSp[MS][MV]_*"),
    CUSPARSE("cusparseSpGEMM*"),
    CUSPARSE("cusparseSDDMM*"),
    CUSPARSE("cusparseSparseToDense"),
    CUSPARSE("cusparseDenseToSparse_*"),
    CUSPARSE("cusparseGather"),
    CUSPARSE("cusparseScatter"),
    CUSPARSE("cusparseCreateIdentityPermutation"),
    CALL("cusparseLtMatmul", ROLE_LIBRARY, STREAM_IN_LIST),
    CALL("cusparseLtMatmulSearch", ROLE_LIBRARY, STREAM_IN_LIST),
    CUSOLVER("cusolverDn[SDCZX][ghloptus][aenorty][a-z]*", "cusolverDn"),
    CUSOLVER("cusolverDn[SDCZ][A-Z]ge[sl][vs]", "cusolverDn"),
    CUSOLVER("cusolverSp[SDCZX]csr*", "cusolverSp"),
    CALL("cufftExec?2?", ROLE_LIBRARY, STREAM_OF_PLAN),
    CALL("cufftXtExec", ROLE_LIBRARY, STREAM_OF_PLAN),
    CALL("cufftCreate", ROLE_NEW_PLAN, 0),
    CALL("cufftPlan[123]d", ROLE_NEW_PLAN, 0),
    CALL("cufftPlanMany", ROLE_NEW_PLAN, 0),
    CALL("cufftSetStream", ROLE_PLAN_STREAM, 0),

    NCCL("ncclAllReduce", 6, AT(0) | AT(1)),
    NCCL("ncclAllGather", 5, AT(0) | AT(1)),
    NCCL("ncclAlltoAll", 5, AT(0) | AT(1)),
    NCCL("ncclBcast", 5, AT(0)),
    CALL("ncclBroadcast", ROLE_COLLECTIVE, 6),
    CALL("ncclGather", ROLE_COLLECTIVE, 6),
    CALL("ncclPutSignal", ROLE_COLLECTIVE, 10),
    NCCL("ncclRecv", 5, AT(0)),
    CALL("ncclReduce", ROLE_COLLECTIVE, 7),
    NCCL("ncclReduceScatter", 6, AT(0) | AT(1)),
    CALL("ncclScatter", ROLE_COLLECTIVE, 6),
    NCCL("ncclSend", 5, AT(0)),
    CALL("ncclSignal", ROLE_COLLECTIVE, 5),
    CALL("ncclWaitSignal", ROLE_COLLECTIVE, 3),
    CALL("ncclCommGetAsyncError", ROLE_NCCL_PROGRESS, 0),
    CALL("ncclGroupStart", ROLE_GROUP_START, 0),
    CALL("ncclGroupEnd", ROLE_GROUP_END, 0),

    CALL("cudaStreamSynchronize", ROLE_WAIT, 0),
    CALL("cudaDeviceSynchronize", ROLE_WAIT_FOR_ALL, STREAM_IS_DEFAULT),
    CALL("cuStreamSynchronize", ROLE_WAIT, 0),
    /* PyTorch calls it after every failure, so it shows a fault that an unlisted call has met. */
    CALL("cudaGetLastError", ROLE_LAST_ERROR, 0),
    /* Only its result is used, as its later form can wait for any context. */
    BOTH_FORMS("cuCtxSynchronize", ROLE_LAST_ERROR, 0),

    CALL("cuModuleUnload", ROLE_UNLOAD, 0),
    CALL("cuLibraryUnload", ROLE_UNLOAD, 0),
    CALL("cudaLibraryUnload", ROLE_UNLOAD, 0),
    /* Not the stream-ordered forms: a graph may free its own memory, and each replay gets it anew.
     */
    CALL("cudaFree", ROLE_FREE, 0),
    CALL("cudaFreeHost", ROLE_FREE, 0),
    BOTH_FORMS("cuMemFree", ROLE_FREE, 0),
    CALL("cuMemFreeHost", ROLE_FREE, 0),
    BOTH_FORMS("cuGetProcAddress", ROLE_LOOKUP, 0),
};

bool symbol_has_known_prefix(const char *name)
{
    return strncmp(name, "cu", 2) == 0 || strncmp(name, "__cu", 4) == 0 ||
           strncmp(name, "nccl", 4) == 0;
}

const Symbol *symbol_find(const char *name)
{
    for (size_t i = 0; i < sizeof passed_over / sizeof *passed_over; i++) {
        if (fnmatch(passed_over[i], name, 0) == 0)
            return NULL;
    }
    for (size_t i = 0; i < sizeof symbols / sizeof *symbols; i++) {
        if (fnmatch(symbols[i].pattern, name, 0) == 0)
            return &symbols[i];
    }
    return graph_call_find(name);
}
