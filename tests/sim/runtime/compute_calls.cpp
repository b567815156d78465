// The compute calls of cuBLAS and cuDNN that take their stream from a handle. Each is queued by
// name and reads only its first argument, so this file leaves out the headers and their prototypes.
#include "library.h"

namespace
{

constexpr int cublas_execution_failed = 13;
constexpr int cudnn_execution_failed = 5000;

} // namespace

#define QUEUED(name, failure)                                                                      \
    extern "C" int name(const sim::LibraryHandle *handle)                                          \
    {                                                                                              \
        return sim::library_launch(handle->stream, #name) ? 0 : (failure);                         \
    }
#define CUBLAS(name) QUEUED(cublas##name, cublas_execution_failed)
#define CUBLAS_EVERY_TYPE(name) CUBLAS(S##name) CUBLAS(D##name) CUBLAS(C##name) CUBLAS(Z##name)
#define CUDNN(name) QUEUED(cudnn##name, cudnn_execution_failed)

CUBLAS_EVERY_TYPE(gelsBatched)
CUBLAS_EVERY_TYPE(gemm_v2)
CUBLAS_EVERY_TYPE(gemmBatched)
CUBLAS_EVERY_TYPE(gemmStridedBatched)
CUBLAS_EVERY_TYPE(gemv_v2)
CUBLAS_EVERY_TYPE(geqrfBatched)
CUBLAS_EVERY_TYPE(getrfBatched)
CUBLAS_EVERY_TYPE(getrsBatched)
CUBLAS_EVERY_TYPE(trsm_v2)
CUBLAS_EVERY_TYPE(trsmBatched)
CUBLAS(Cdotc_v2)
CUBLAS(Cdotu_v2)
CUBLAS(Ddot_v2)
CUBLAS(DotEx)
CUBLAS(GemmBatchedEx)
CUBLAS(GemmEx)
CUBLAS(GemmStridedBatchedEx)
CUBLAS(Sdot_v2)
CUBLAS(SgemmEx)
CUBLAS(Zdotc_v2)
CUBLAS(Zdotu_v2)

CUDNN(BackendExecute)
CUDNN(BatchNormalizationBackwardEx)
CUDNN(BatchNormalizationForwardInference)
CUDNN(BatchNormalizationForwardTrainingEx)
CUDNN(CTCLoss)
CUDNN(CTCLoss_v8)
CUDNN(RNNBackwardData_v8)
CUDNN(RNNBackwardWeights_v8)
CUDNN(RNNForward)
CUDNN(SpatialTfGridGeneratorBackward)
CUDNN(SpatialTfGridGeneratorForward)
CUDNN(SpatialTfSamplerBackward)
CUDNN(SpatialTfSamplerForward)
