// The way into every driver and NVML function: counting, logging, injected failures and blocking.
#pragma once

#include <string>

#include "state.h"

namespace sim
{

struct CallSite {
    const char *name;
    uint64_t count;
    CallSite *next;
};

struct CallFailure {
    std::string name;
    int code;
    int64_t skip;
};

struct Calls {
    CallSite *sites; // those called so far
    bool watched;    // set for good by the first use of anything below
    std::vector<CallFailure> failures;
    std::vector<std::string> blocked; // "" stands for every call that needs a context
    int logs_open;
    std::string log; // one name a line
};

extern Calls &calls;

enum class Needs : uint8_t { nothing, init, context, live_context };

// Returns the injected code, or 0.
int intercept(CallSite &site, Needs needs);

inline CUresult enter(CallSite &site, Needs needs)
{
    if (site.count++ == 0 || calls.watched) {
        TRY(static_cast<CUresult>(intercept(site, needs)));
    }
    if (needs == Needs::nothing) {
        return CUDA_SUCCESS;
    }
    if (!state.initialised || state.forked) {
        return CUDA_ERROR_NOT_INITIALIZED;
    }
    if (needs == Needs::init) {
        return CUDA_SUCCESS;
    }
    if (thread.context == nullptr) {
        return CUDA_ERROR_INVALID_CONTEXT;
    }
    if (thread.context->context_id == 0) {
        return CUDA_ERROR_CONTEXT_IS_DESTROYED;
    }
    return needs == Needs::live_context ? thread.context->error : CUDA_SUCCESS;
}

} // namespace sim

// cuda.h renames functions with macros, so __func__ is the exported, versioned name.
#define DRIVER_CALL(needs)                                                                         \
    static sim::CallSite site{__func__, 0, nullptr};                                               \
    const sim::Lock lock;                                                                          \
    TRY(sim::enter(site, sim::Needs::needs))
