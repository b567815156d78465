// Shared by the files that stand in for libcudart. They are preloaded, so what they do not define
// falls to the real library. That keeps its error strings in use.
#pragma once

#include <cuda_runtime_api.h>

#include "../core/streams.h"

namespace sim
{

// Loads and initialises the driver, as the first runtime call does. Call it without the lock.
CUresult start_runtime();
// Binds the primary context of the thread's device, unless the thread has a context.
CUresult bind_context();
void *driver_symbol(const char *name);

extern __thread cudaError_t last_error __attribute__((tls_model("initial-exec")));

// The two APIs number their common errors alike.
inline cudaError_t report(CUresult result)
{
    if (result != CUDA_SUCCESS && result != CUDA_ERROR_NOT_READY) {
        last_error = static_cast<cudaError_t>(result);
    }
    return static_cast<cudaError_t>(result);
}

template <class Body>
cudaError_t with_driver(Body body)
{
    if (const CUresult failure = start_runtime()) {
        return report(failure);
    }
    const Lock lock;
    return report(body());
}

template <class Body>
cudaError_t with_context(Body body)
{
    return with_driver([&] {
        TRY(bind_context());
        TRY(thread.context->error);
        return body();
    });
}

template <class Body>
cudaError_t with_stream(const void *handle, Body body)
{
    return with_driver([&] {
        Stream *stream = nullptr;
        TRY(bind_context());
        TRY(find_stream(handle, &stream));
        return body(*stream);
    });
}

template <class Target, class Value>
CUresult put_if_wanted(Target *target, Value value)
{
    if (target != nullptr) {
        *target = value;
    }
    return CUDA_SUCCESS;
}

} // namespace sim
