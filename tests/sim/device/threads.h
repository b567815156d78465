#pragma once

#include "abi.h"

namespace sim
{

int run_grid(const KernelRun &run);
// Ends the launch from inside one of its threads.
[[noreturn]] void trap(int code);

} // namespace sim
