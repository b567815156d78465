#include "library.h"

#include "../core/launches.h"
#include "runtime.h"

namespace sim
{

namespace
{

// A real library has its own copy of the runtime, and so its own last error.
template <class Body>
bool privately(const void *stream, Body body)
{
    const cudaError_t earlier = last_error;
    const cudaError_t result = with_stream(stream, body);
    last_error = earlier;
    return result == cudaSuccess;
}

} // namespace

LibraryHandle *new_library_handle()
{
    return privately(nullptr, [](Stream &) { return CUDA_SUCCESS; }) ? new LibraryHandle{}
                                                                     : nullptr;
}

bool library_launch(const void *stream, const char *name)
{
    return privately(stream, [&](Stream &queue) { return launch(queue, Launch::library, name); });
}

} // namespace sim
