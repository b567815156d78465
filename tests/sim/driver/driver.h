// Shared by the files of libcuda.so.1. cuda.h gives every definition its C linkage and checks it.
#pragma once

#include "../core/calls.h"

namespace sim
{

template <class Handle, class Object>
CUresult put_handle(Handle *target, Object *object)
{
    return put(target, reinterpret_cast<Handle>(object));
}

inline void *as_pointer(CUdeviceptr address)
{
    return reinterpret_cast<void *>(address);
}

} // namespace sim

// Exports `name` only from a driver version on: before it, dlsym gives null. The definition that
// follows is `since::name`.
// NOLINTBEGIN(bugprone-macro-parentheses): `name` is declared here
#define SINCE(version, name)                                                                       \
    namespace since                                                                                \
    {                                                                                              \
    static decltype(::name) name;                                                                  \
    }                                                                                              \
    extern "C" {                                                                                   \
    __attribute__((used)) static decltype(&name) resolve_##name()                                  \
    {                                                                                              \
        return sim::state.settings.driver_version >= (version) ? since::name : nullptr;            \
    }                                                                                              \
    decltype(name) name __attribute__((ifunc("resolve_" #name)));                                  \
    }
// NOLINTEND(bugprone-macro-parentheses)
