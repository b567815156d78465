// cuDNN calls with nothing to remember. They read at most one argument, so this file leaves out the
// header and its prototypes.
#include <cstddef>

namespace
{

char placeholder;

int put_size(size_t *bytes)
{
    *bytes = 16; // PyTorch takes 0 to mean that a buffer was never made
    return 0;
}

} // namespace

#define IGNORED(name)                                                                              \
    extern "C" int cudnn##name()                                                                   \
    {                                                                                              \
        return 0;                                                                                  \
    }
#define DESCRIPTOR(kind)                                                                           \
    extern "C" int cudnnCreate##kind##Descriptor(void **descriptor)                                \
    {                                                                                              \
        *descriptor = &placeholder;                                                                \
        return 0;                                                                                  \
    }                                                                                              \
    IGNORED(Destroy##kind##Descriptor)

DESCRIPTOR(Activation)
DESCRIPTOR(CTCLoss)
DESCRIPTOR(Dropout)
DESCRIPTOR(Filter)
DESCRIPTOR(RNNData)
DESCRIPTOR(SpatialTransformer)

IGNORED(BackendFinalize)
IGNORED(RestoreDropoutDescriptor)
IGNORED(SetActivationDescriptor)
IGNORED(SetCTCLossDescriptor_v9)
IGNORED(SetCTCLossDescriptorEx)
IGNORED(SetDropoutDescriptor)
IGNORED(SetFilterNdDescriptor)
IGNORED(SetRNNDataDescriptor)
IGNORED(SetSpatialTransformerNdDescriptor)

// Each answers through its last argument. Those before it are pointers or enums.
using Word = void *;

extern "C" {

int cudnnDropoutGetStatesSize(Word, size_t *bytes)
{
    return put_size(bytes);
}

int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(Word, Word, Word, Word, Word,
                                                         size_t *bytes)
{
    return put_size(bytes);
}

int cudnnGetCTCLossWorkspaceSize_v8(Word, Word, Word, Word, Word, size_t *bytes)
{
    return put_size(bytes);
}

int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(Word, Word, Word, Word, Word, Word,
                                                             Word, Word, size_t *bytes)
{
    return put_size(bytes);
}

int cudnnGetCTCLossWorkspaceSize(Word, Word, Word, Word, Word, Word, Word, Word, size_t *bytes)
{
    return put_size(bytes);
}

int cudnnGetBatchNormalizationBackwardExWorkspaceSize(Word, Word, Word, Word, Word, Word, Word,
                                                      Word, Word, Word, size_t *bytes)
{
    return put_size(bytes);
}

} // extern "C"
