// Enough of cuFFT, cuSPARSE and cuSOLVER for an FFT, a sparse product and a Cholesky factor. Each
// is queued by name and computes nothing. Few arguments are read, so the headers are left out.
#include <array>
#include <atomic>
#include <cstddef>

#include "library.h"

using namespace sim;

namespace
{

constexpr int not_initialised = 1;
constexpr int execution_failed = 6; // in all three
constexpr int cufft_allocation_failed = 2;

std::array<std::atomic<void *>, 4096> plan_streams;
std::atomic<unsigned> plan_count;

} // namespace

#define INERT(name)                                                                                \
    extern "C" int name()                                                                          \
    {                                                                                              \
        return 0;                                                                                  \
    }

#define QUEUED(name)                                                                               \
    extern "C" int name(const LibraryHandle *handle)                                               \
    {                                                                                              \
        return library_launch(handle->stream, #name) ? 0 : execution_failed;                       \
    }

#define HANDLE_CALLS(library)                                                                      \
    extern "C" int library##Create(LibraryHandle **handle)                                         \
    {                                                                                              \
        *handle = new_library_handle();                                                            \
        return *handle != nullptr ? 0 : not_initialised;                                           \
    }                                                                                              \
    extern "C" int library##Destroy(LibraryHandle *handle)                                         \
    {                                                                                              \
        delete handle;                                                                             \
        return 0;                                                                                  \
    }                                                                                              \
    extern "C" int library##SetStream(LibraryHandle *handle, void *stream)                         \
    {                                                                                              \
        handle->stream = stream;                                                                   \
        return 0;                                                                                  \
    }                                                                                              \
    extern "C" int library##GetStream(const LibraryHandle *handle, void **stream)                  \
    {                                                                                              \
        *stream = handle->stream;                                                                  \
        return 0;                                                                                  \
    }

HANDLE_CALLS(cusparse)
INERT(cusparseSetPointerMode)
QUEUED(cusparseSpMM)

extern "C" int cusparseSpMM_bufferSize(void *, int, int, void *, void *, void *, void *, void *,
                                       int, int, size_t *bytes)
{
    *bytes = 0;
    return 0;
}

HANDLE_CALLS(cusolverDn)
INERT(cusolverDnCreateParams)
INERT(cusolverDnDestroyParams)
QUEUED(cusolverDnXpotrf)

extern "C" int cusolverDnXpotrf_bufferSize(void *, void *, int, long, int, void *, long, int,
                                           size_t *device_bytes, size_t *host_bytes)
{
    *device_bytes = *host_bytes = 0;
    return 0;
}

INERT(cufftDestroy)
INERT(cufftSetAutoAllocation)
INERT(cufftSetWorkArea)

extern "C" int cufftCreate(unsigned *plan)
{
    *plan = ++plan_count;
    return *plan < plan_streams.size() ? 0 : cufft_allocation_failed;
}

extern "C" int cufftXtMakePlanMany(unsigned, int, void *, void *, long, long, int, void *, long,
                                   long, int, long, size_t *bytes)
{
    *bytes = 0;
    return 0;
}

extern "C" int cufftSetStream(unsigned plan, void *stream)
{
    plan_streams.at(plan) = stream;
    return 0;
}

extern "C" int cufftXtExec(unsigned plan)
{
    return library_launch(plan_streams.at(plan), "cufftXtExec") ? 0 : execution_failed;
}
