#include "library.h"

#include <utility>

#include "../core/launches.h"
#include "runtime.h"

namespace sim
{

// A real library has its own copy of the runtime, so both functions leave the last error alone.

LibraryHandle *new_library_handle()
{
    const cudaError_t earlier = last_error;
    const cudaError_t result = with_context([] { return CUDA_SUCCESS; });
    last_error = earlier;
    return result == cudaSuccess ? new LibraryHandle{} : nullptr;
}

bool library_launch(const void *stream, const char *name, Work *work)
{
    const cudaError_t earlier = last_error;
    const cudaError_t result = with_stream(stream, [&](Stream &queue) {
        return launch(queue, Launch::library, name, std::exchange(work, nullptr));
    });
    last_error = earlier;
    if (work != nullptr) {
        const Lock lock;
        discard(work);
    }
    return result == cudaSuccess;
}

} // namespace sim
