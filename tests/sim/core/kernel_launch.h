// Checks a kernel launch's shape, gathers its parameters, and queues it.
#pragma once

#include "modules.h"

namespace sim
{

struct LaunchShape {
    Dim grid, block;
    size_t shared_bytes;
};

CUresult launch_function(Function &function, const LaunchShape &shape, const void *stream,
                         void **parameters, void **extra);

} // namespace sim
