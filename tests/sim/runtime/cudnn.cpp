// The parts of cuDNN whose answers PyTorch reads. compute_calls.cpp and cudnn_inert.cpp have the
// rest.
#include <cudnn.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "library.h"

using namespace sim;

struct cudnnTensorStruct {
    cudnnDataType_t type;
    std::vector<int> sizes, strides;
};

struct cudnnRNNStruct {
    cudnnDataType_t type;
    int gates, directions, inputs, hidden, outputs, layers;
};

namespace
{

// Layer 3 keeps the CPU generator's state there, to draw the same dropout in backward.
constexpr size_t rnn_reserve_bytes = 8192;

// All that a backend descriptor keeps.
using DataPointers = std::vector<void *>;

LibraryHandle &state_of(cudnnHandle_t handle)
{
    return *reinterpret_cast<LibraryHandle *>(handle);
}

template <class Target, class Value>
cudnnStatus_t put(Target *target, Value value)
{
    if (target != nullptr) {
        *target = std::move(value);
    }
    return CUDNN_STATUS_SUCCESS;
}

size_t element_bytes(cudnnDataType_t type)
{
    if (type == CUDNN_DATA_DOUBLE) {
        return 8;
    }
    return type == CUDNN_DATA_FLOAT ? 4 : 2;
}

struct Matrix {
    int rows, columns;

    size_t elements() const
    {
        return static_cast<size_t>(rows) * columns;
    }
};

// A layer has a matrix for each gate's input, one for each gate's state, and perhaps a projection.
Matrix rnn_matrix(const cudnnRNNStruct &rnn, int pseudo_layer, int index)
{
    if (index < rnn.gates) {
        return {rnn.hidden,
                pseudo_layer < rnn.directions ? rnn.inputs : rnn.outputs * rnn.directions};
    }
    if (index < 2 * rnn.gates) {
        return {rnn.hidden, rnn.outputs};
    }
    return {rnn.outputs != rnn.hidden ? rnn.outputs : 0, rnn.hidden};
}

// All the matrices come first, and then all the biases.
size_t elements_before_matrix(const cudnnRNNStruct &rnn, int pseudo_layer, int index)
{
    const int per_layer = 2 * rnn.gates + 1;
    size_t elements = 0;
    for (int earlier = 0; earlier < pseudo_layer * per_layer + index; earlier++) {
        elements += rnn_matrix(rnn, earlier / per_layer, earlier % per_layer).elements();
    }
    return elements;
}

size_t elements_before_bias(const cudnnRNNStruct &rnn, int pseudo_layer, int index)
{
    return elements_before_matrix(rnn, rnn.layers * rnn.directions, 0) +
           static_cast<size_t>(pseudo_layer * 2 * rnn.gates + index) * rnn.hidden;
}

void describe_weights(const cudnnRNNStruct &rnn, const void *space, size_t offset, Matrix matrix,
                      cudnnTensorDescriptor_t descriptor, void **address)
{
    char *start = static_cast<char *>(const_cast<void *>(space));
    put(address, matrix.rows != 0 ? start + offset * element_bytes(rnn.type) : nullptr);
    put(descriptor, cudnnTensorStruct{rnn.type,
                                      {1, matrix.rows, matrix.columns},
                                      {matrix.rows * matrix.columns, matrix.columns, 1}});
}

} // namespace

size_t cudnnGetVersion()
{
    return CUDNN_VERSION;
}

size_t cudnnGetCudartVersion()
{
    return CUDART_VERSION;
}

cudnnStatus_t cudnnGetProperty(libraryPropertyType which, int *value)
{
    if (which == MAJOR_VERSION) {
        return put(value, CUDNN_MAJOR);
    }
    return put(value, which == MINOR_VERSION ? CUDNN_MINOR : CUDNN_PATCHLEVEL);
}

const char *cudnnGetErrorString(cudnnStatus_t status)
{
    if (status == CUDNN_STATUS_SUCCESS) {
        return "CUDNN_STATUS_SUCCESS";
    }
    return status == CUDNN_STATUS_EXECUTION_FAILED ? "CUDNN_STATUS_EXECUTION_FAILED"
                                                   : "CUDNN_STATUS_INTERNAL_ERROR";
}

void cudnnGetLastErrorString(char *message, size_t size)
{
    std::fill_n(message, size, '\0');
}

cudnnStatus_t cudnnCreate(cudnnHandle_t *handle)
{
    *handle = reinterpret_cast<cudnnHandle_t>(new_library_handle());
    return *handle != nullptr ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_INTERNAL_ERROR;
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle)
{
    delete &state_of(handle);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream)
{
    return put(&state_of(handle).stream, stream);
}

cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t *stream)
{
    return put(stream, static_cast<cudaStream_t>(state_of(handle).stream));
}

cudnnStatus_t cudnnCreateTensorDescriptor(cudnnTensorDescriptor_t *tensor)
{
    *tensor = new cudnnTensorStruct{};
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroyTensorDescriptor(cudnnTensorDescriptor_t tensor)
{
    delete tensor;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetTensorNdDescriptor(cudnnTensorDescriptor_t tensor, cudnnDataType_t type,
                                         int rank, const int sizes[], const int strides[])
{
    return put(tensor, cudnnTensorStruct{type, {sizes, sizes + rank}, {strides, strides + rank}});
}

cudnnStatus_t cudnnGetTensorNdDescriptor(cudnnTensorDescriptor_t tensor, int room,
                                         cudnnDataType_t *type, int *rank, int sizes[],
                                         int strides[])
{
    *type = tensor->type;
    *rank = static_cast<int>(tensor->sizes.size());
    std::copy_n(tensor->sizes.begin(), std::min(room, *rank), sizes);
    std::copy_n(tensor->strides.begin(), std::min(room, *rank), strides);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnCreateRNNDescriptor(cudnnRNNDescriptor_t *rnn)
{
    *rnn = new cudnnRNNStruct{};
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroyRNNDescriptor(cudnnRNNDescriptor_t rnn)
{
    delete rnn;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetRNNDescriptor_v8(cudnnRNNDescriptor_t rnn, cudnnRNNAlgo_t,
                                       cudnnRNNMode_t cell, cudnnRNNBiasMode_t,
                                       cudnnDirectionMode_t direction, cudnnRNNInputMode_t,
                                       cudnnDataType_t type, cudnnDataType_t /*precision*/,
                                       cudnnMathType_t, int32_t inputs, int32_t hidden,
                                       int32_t projected, int32_t layers, cudnnDropoutDescriptor_t,
                                       uint32_t /*flags*/)
{
    const int gates = cell == CUDNN_LSTM ? 4 : 1 + 2 * static_cast<int>(cell == CUDNN_GRU);
    const int directions = direction == CUDNN_BIDIRECTIONAL ? 2 : 1;
    const int outputs = projected != 0 ? projected : hidden;
    return put(rnn, cudnnRNNStruct{type, gates, directions, inputs, hidden, outputs, layers});
}

cudnnStatus_t cudnnGetRNNWeightSpaceSize(cudnnHandle_t, cudnnRNNDescriptor_t rnn, size_t *bytes)
{
    return put(bytes, elements_before_bias(*rnn, rnn->layers * rnn->directions, 0) *
                          element_bytes(rnn->type));
}

cudnnStatus_t cudnnGetRNNWeightParams(cudnnHandle_t, cudnnRNNDescriptor_t rnn, int32_t pseudo_layer,
                                      size_t /*bytes*/, const void *space, int32_t index,
                                      cudnnTensorDescriptor_t matrix, void **matrix_address,
                                      cudnnTensorDescriptor_t bias, void **bias_address)
{
    describe_weights(*rnn, space, elements_before_matrix(*rnn, pseudo_layer, index),
                     rnn_matrix(*rnn, pseudo_layer, index), matrix, matrix_address);
    describe_weights(*rnn, space, elements_before_bias(*rnn, pseudo_layer, index),
                     {index < 2 * rnn->gates ? rnn->hidden : 0, 1}, bias, bias_address);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetRNNTempSpaceSizes(cudnnHandle_t, cudnnRNNDescriptor_t, cudnnForwardMode_t,
                                        cudnnRNNDataDescriptor_t, size_t *workspace_bytes,
                                        size_t *reserve_bytes)
{
    put(workspace_bytes, 0);
    return put(reserve_bytes, rnn_reserve_bytes);
}

// Every graph has one engine, which has no notes or knobs and needs no workspace.
cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t room,
                                       int64_t *count, void *values)
{
    if (name == CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS) {
        const auto &pointers = *static_cast<DataPointers *>(descriptor);
        const int64_t given = std::min(room, static_cast<int64_t>(pointers.size()));
        std::copy_n(pointers.begin(), given, static_cast<void **>(values));
        return put(count, static_cast<int64_t>(pointers.size()));
    }
    if (type == CUDNN_TYPE_INT64 && room > 0) {
        put(static_cast<int64_t *>(values), name == CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT);
    }
    const bool is_single = type == CUDNN_TYPE_INT64 || name == CUDNN_ATTR_ENGINEHEUR_RESULTS ||
                           name == CUDNN_ATTR_ENGINECFG_ENGINE ||
                           name == CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG;
    return put(count, is_single ? 1 : 0);
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t,
                                           cudnnBackendDescriptor_t *descriptor)
{
    *descriptor = new DataPointers;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor)
{
    delete static_cast<DataPointers *>(descriptor);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t, int64_t count,
                                       const void *values)
{
    if (name == CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS) {
        const auto *first = static_cast<void *const *>(values);
        static_cast<DataPointers *>(descriptor)->assign(first, first + count);
    }
    return CUDNN_STATUS_SUCCESS;
}
