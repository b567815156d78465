#include "calls.h"

#include <algorithm>

#include "streams.h"

namespace sim
{

Calls &calls = *new Calls{};

namespace
{

// "cuMemAlloc" also names cuMemAlloc_v2.
bool names(const std::string &wanted, const std::string &name)
{
    return name == wanted || name.rfind(wanted + "_v", 0) == 0;
}

bool is_blocked(const char *name, Needs needs)
{
    return std::any_of(calls.blocked.begin(), calls.blocked.end(), [&](const std::string &wanted) {
        return wanted.empty() ? needs >= Needs::context : names(wanted, name);
    });
}

void kill_contexts(CUresult error)
{
    for (Device *device : state.visible) {
        if (device->context_id != 0 && (thread.context == nullptr || thread.context == device)) {
            kill_context(*device, error, never);
        }
    }
}

} // namespace

int intercept(CallSite &site, Needs needs)
{
    if (site.count == 1) {
        site.next = calls.sites;
        calls.sites = &site;
    }
    if (calls.logs_open != 0) {
        calls.log.append(site.name).push_back('\n');
    }
    while (is_blocked(site.name, needs)) {
        block();
    }
    for (auto failure = calls.failures.begin(); failure != calls.failures.end(); ++failure) {
        if (names(failure->name, site.name) && failure->skip-- <= 0) {
            const int code = failure->code;
            calls.failures.erase(failure);
            if (is_sticky(code)) {
                kill_contexts(static_cast<CUresult>(code));
            }
            return code;
        }
    }
    return 0;
}

} // namespace sim
