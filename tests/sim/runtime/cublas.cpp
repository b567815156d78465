// cuBLAS and cuBLASLt. A compute call is queued by name and computes nothing. cuBLASLt's
// descriptors are host objects, and are left to the real library.
#include <cublasLt.h>

#include "library.h"

using namespace sim;

namespace
{

LibraryHandle &state_of(cublasHandle_t handle)
{
    return *reinterpret_cast<LibraryHandle *>(handle);
}

cublasStatus_t queue(const void *stream, const char *name)
{
    return library_launch(stream, name) ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}

template <class Handle>
cublasStatus_t create(Handle *handle)
{
    *handle = reinterpret_cast<Handle>(new_library_handle());
    return *handle != nullptr ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_INITIALIZED;
}

} // namespace

cublasStatus_t cublasCreate_v2(cublasHandle_t *handle)
{
    return create(handle);
}

cublasStatus_t cublasDestroy_v2(cublasHandle_t handle)
{
    delete &state_of(handle);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t stream)
{
    state_of(handle).stream = stream;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGetStream_v2(cublasHandle_t handle, cudaStream_t *stream)
{
    *stream = static_cast<cudaStream_t>(state_of(handle).stream);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode)
{
    state_of(handle).math_mode = mode;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGetMathMode(cublasHandle_t handle, cublasMath_t *mode)
{
    *mode = static_cast<cublasMath_t>(state_of(handle).math_mode);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetPointerMode_v2(cublasHandle_t handle, cublasPointerMode_t mode)
{
    state_of(handle).pointer_mode = mode;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGetPointerMode_v2(cublasHandle_t handle, cublasPointerMode_t *mode)
{
    *mode = static_cast<cublasPointerMode_t>(state_of(handle).pointer_mode);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace_v2(cublasHandle_t /*handle*/, void * /*memory*/, size_t /*size*/)
{
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t *handle)
{
    return create(handle);
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle)
{
    return cublasDestroy_v2(reinterpret_cast<cublasHandle_t>(handle));
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t, int /*wanted*/,
                                              cublasLtMatmulHeuristicResult_t results[], int *found)
{
    results[0] = {};
    *found = 1;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t, const void * /*alpha*/,
                              const void * /*a*/, cublasLtMatrixLayout_t, const void * /*b*/,
                              cublasLtMatrixLayout_t, const void * /*beta*/, const void * /*c*/,
                              cublasLtMatrixLayout_t, void * /*d*/, cublasLtMatrixLayout_t,
                              const cublasLtMatmulAlgo_t *, void * /*workspace*/,
                              size_t /*workspace_bytes*/, cudaStream_t stream)
{
    return queue(stream, "cublasLtMatmul");
}
