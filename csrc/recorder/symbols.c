#include "symbols.h"
#include "graph_calls.h"

#include <fnmatch.h>
#include <string.h>

#define KERNEL(name, word, form) {name, ROLE_KERNEL, word, form, NULL}
#define CALL(name, role, word) {name, role, word, KERNEL_UNNAMED, NULL}
#define CUBLAS(pattern) {pattern, ROLE_LIBRARY, 0, KERNEL_UNNAMED, "cublasGetStream_v2"}
#define CUDNN(pattern) {pattern, ROLE_LIBRARY, 0, KERNEL_UNNAMED, "cudnnGetStream"}
#define CUSPARSE(pattern) {pattern, ROLE_LIBRARY, 0, KERNEL_UNNAMED, "cusparseGetStream"}
#define CUSOLVER(pattern, kind) {pattern, ROLE_LIBRARY, 0, KERNEL_UNNAMED, kind "GetStream"}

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
    CALL("cudaMemcpyAsync", ROLE_COPY, 4),
    CALL("cudaMemcpyPeerAsync", ROLE_COPY, 5),
    CALL("cudaMemcpy2DAsync", ROLE_COPY, 7),
    CALL("cudaMemsetAsync", ROLE_COPY, 3),
    CALL("cudaMemcpy", ROLE_COPY, STREAM_IS_DEFAULT),
    CALL("cudaMemcpy2D", ROLE_COPY, STREAM_IS_DEFAULT),
    CALL("cudaMemcpyPeer", ROLE_COPY, STREAM_IS_DEFAULT),
    CALL("cudaMemcpyToSymbol", ROLE_COPY, STREAM_IS_DEFAULT),
    CALL("cudaMemcpyFromSymbol", ROLE_COPY, STREAM_IS_DEFAULT),
    CALL("cudaMemset", ROLE_COPY, STREAM_IS_DEFAULT),
    CALL("cuMemcpyAsync", ROLE_COPY, 3),
    BOTH_FORMS("cuMemcpy[DH]to[DH]Async", ROLE_COPY, 3),
    CALL("cuMemsetD8Async", ROLE_COPY, 3),
    CALL("cuMemsetD[13][62]Async", ROLE_COPY, 3),
    CALL("cuMemcpy", ROLE_COPY, STREAM_IS_DEFAULT),
    BOTH_FORMS("cuMemcpy[DH]to[DH]", ROLE_COPY, STREAM_IS_DEFAULT),
    BOTH_FORMS("cuMemsetD8", ROLE_COPY, STREAM_IS_DEFAULT),
    BOTH_FORMS("cuMemsetD[13][62]", ROLE_COPY, STREAM_IS_DEFAULT),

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

    CALL("ncclAllReduce", ROLE_COLLECTIVE, 6),
    CALL("ncclAllGather", ROLE_COLLECTIVE, 5),
    CALL("ncclAlltoAll", ROLE_COLLECTIVE, 5),
    CALL("ncclBcast", ROLE_COLLECTIVE, 5),
    CALL("ncclBroadcast", ROLE_COLLECTIVE, 6),
    CALL("ncclGather", ROLE_COLLECTIVE, 6),
    CALL("ncclPutSignal", ROLE_COLLECTIVE, 10),
    CALL("ncclRecv", ROLE_COLLECTIVE, 5),
    CALL("ncclReduce", ROLE_COLLECTIVE, 7),
    CALL("ncclReduceScatter", ROLE_COLLECTIVE, 6),
    CALL("ncclScatter", ROLE_COLLECTIVE, 6),
    CALL("ncclSend", ROLE_COLLECTIVE, 5),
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
