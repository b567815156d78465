// What the cudasim Python package calls.
#include <cstring>

#include "calls.h"
#include "capture.h"
#include "identity.h"
#include "memory.h"

using namespace sim;

namespace
{

// The text stays valid until the calling thread asks for another.
const char *hand_over(std::string text)
{
    static thread_local std::string held;
    held = std::move(text);
    return held.c_str();
}

// Logs nest: each reader remembers where it began.
const char *close_log(int &open, std::string &log, size_t begin)
{
    const char *text = hand_over(log.substr(begin));
    if (--open == 0) {
        log = std::string();
    }
    return text;
}

Device *with_context(int ordinal)
{
    Device *device = nullptr;
    const bool found = !state.forked && find_device(ordinal, &device) == CUDA_SUCCESS;
    return found && device->context_id != 0 ? device : nullptr;
}

Stream *stream_of(int ordinal, const void *handle)
{
    if (handle != nullptr && handle != CU_STREAM_LEGACY) {
        return stream_at(handle);
    }
    Device *device = with_context(ordinal);
    return device != nullptr ? device->legacy : nullptr;
}

void end_hangs()
{
    for (Device *device : state.visible) {
        device->hung = false;
        for (Stream *stream : device->streams) {
            stream->hangs_at = never;
        }
    }
    calls.blocked.clear();
    wake_blocked();
}

} // namespace

extern "C" {

bool cudasim_exchange_setting(const char *name, int64_t *value)
{
    const Lock lock;
    int64_t *setting = find_setting(name);
    if (setting != nullptr) {
        std::swap(*setting, *value);
    }
    return setting != nullptr;
}

void cudasim_counts(Counts *counts)
{
    const Lock lock;
    *counts = state.counts;
}

bool cudasim_initialised()
{
    const Lock lock;
    return state.initialised;
}

// -1 if there is no context.
int cudasim_context_error(int ordinal)
{
    const Lock lock;
    const Device *device = with_context(ordinal);
    return device != nullptr ? static_cast<int>(device->error) : -1;
}

void cudasim_set_trap(uint64_t id, const char *pattern, int code, int64_t skip, bool counts_own,
                      void (*on_trap)(uint64_t, const char *))
{
    const Lock lock;
    observers.on_trap = on_trap;
    observers.traps.push_back({id, pattern, static_cast<CUresult>(code), skip, counts_own});
}

size_t cudasim_open_launch_log()
{
    const Lock lock;
    observers.logs_open++;
    return observers.log.size();
}

const char *cudasim_close_launch_log(size_t begin)
{
    const Lock lock;
    return close_log(observers.logs_open, observers.log, begin);
}

size_t cudasim_open_call_log()
{
    const Lock lock;
    calls.watched = true;
    calls.logs_open++;
    return calls.log.size();
}

const char *cudasim_close_call_log(size_t begin)
{
    const Lock lock;
    return close_log(calls.logs_open, calls.log, begin);
}

const char *cudasim_call_counts()
{
    const Lock lock;
    std::string text;
    for (const CallSite *site = calls.sites; site != nullptr; site = site->next) {
        text += std::string(site->name) + ' ' + std::to_string(site->count) + '\n';
    }
    return hand_over(text);
}

void cudasim_fail_call(const char *name, int code, int64_t skip)
{
    const Lock lock;
    calls.watched = true;
    calls.failures.push_back({name, code, skip});
}

void cudasim_block_calls(const char *name)
{
    const Lock lock;
    calls.watched = true;
    calls.blocked.emplace_back(name);
}

bool cudasim_hang_device(int ordinal)
{
    const Lock lock;
    Device *device = with_context(ordinal);
    if (device != nullptr) {
        device->hung = true;
    }
    return device != nullptr;
}

bool cudasim_hang_stream(int ordinal, const void *handle)
{
    const Lock lock;
    Stream *stream = stream_of(ordinal, handle);
    if (stream != nullptr && stream->hangs_at == never) {
        enqueue(*stream, {});
        stream->hangs_at = stream->issued - 1;
    }
    return stream != nullptr;
}

void cudasim_release()
{
    const Lock lock;
    end_hangs();
}

void cudasim_revive()
{
    const Lock lock;
    end_hangs();
    observers.traps.clear();
    calls.failures.clear();
    for (Device *device : state.visible) {
        abandon_captures(*device);
        drain(*device); // healthy work completes; a queued fault drops what is behind it
    }
    for (Device *device : state.visible) {
        device->error = CUDA_SUCCESS;
    }
}

int cudasim_launch(int ordinal, const void *handle, const char *name, bool then_wait)
{
    const Lock lock;
    Stream *stream = stream_of(ordinal, handle);
    if (stream == nullptr) {
        return CUDA_ERROR_INVALID_HANDLE;
    }
    TRY(stream->device->error);
    TRY(launch(*stream, Launch::library, name));
    return then_wait ? synchronize(*stream) : CUDA_SUCCESS;
}

bool cudasim_set_health(int index, const int64_t *counters)
{
    const Lock lock;
    if (index < 0 || index >= installed_devices()) {
        return false;
    }
    HardwareHealth &health = state.devices[index].health;
    health = {counters[0], counters[1], counters[2], counters[3],
              counters[4], counters[5], health.xids};
    return true;
}

bool cudasim_report_xid(int index, uint64_t xid)
{
    const Lock lock;
    if (index < 0 || index >= installed_devices()) {
        return false;
    }
    state.devices[index].health.xids.push_back(xid);
    return true;
}

// The rest serves layer 3.

// Returns whether any stream is being captured.
bool cudasim_settle()
{
    const Lock lock;
    settle();
    return open_captures != 0;
}

bool cudasim_is_allocated(uintptr_t address)
{
    const Lock lock;
    return find_region(address) != nullptr;
}

void cudasim_expect_assert(const char *pattern, int code)
{
    expect_assert(pattern, static_cast<CUresult>(code));
}

// A negative count cancels it.
void cudasim_expect_readback(int32_t count)
{
    static thread_local int32_t held;
    held = count;
    thread.readback = count < 0 ? nullptr : &held;
}

// False if the stream is not being captured.
bool cudasim_capture_step(const void *handle, uint64_t step, void (*run)(uint64_t))
{
    const Lock lock;
    Stream *stream = stream_at(handle);
    if (stream == nullptr || stream->capture == nullptr) {
        return false;
    }
    run_step = run;
    add_step(*stream, step);
    return true;
}

// 0 when there are no more.
uint64_t cudasim_next_released_step()
{
    const Lock lock;
    if (released_steps.empty()) {
        return 0;
    }
    const uint64_t step = released_steps.back();
    released_steps.pop_back();
    return step;
}

} // extern "C"
