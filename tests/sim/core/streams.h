// Streams and events. Nothing on a stream completes until the host waits for it, or the queue is
// full, and then no more completes than must.
#pragma once

#include "work.h"

namespace sim
{

struct Capture;

constexpr uint64_t queue_depth = 16384;
constexpr uint64_t never = UINT64_MAX;
constexpr int greatest_priority = -5;

struct Item {
    enum class Kind : uint8_t { launch, marker, wait };

    Kind kind;
    CUresult fault;
    void *target;   // launch: its Work, or null; marker: the word; wait: the other Stream
    uint64_t value; // marker: what to write; wait: the position to wait for
    uint64_t order; // among all streams
};

// A position counts the items queued so far. It keeps growing when the object is reused, so an
// event may outlive its stream.
struct Stream {
    bool alive;
    bool destroyed; // the handle is gone, but work remains
    Device *device;
    unsigned flags;
    int priority;
    uint64_t id;
    Item *ring;
    uint64_t issued, completed;
    uint64_t polled; // what the last query found unfinished
    uint64_t hangs_at;
    Capture *capture;
};

struct Event {
    bool alive;
    bool polled;
    Device *device;
    unsigned flags;
    Stream *stream; // null until recorded
    uint64_t position;
    uint64_t capture_id; // 0 unless it was last recorded in a capture
    double milliseconds;
};

Stream *create_stream(Device &device, unsigned flags, int priority);
CUresult destroy_stream(const void *handle);
// Resolves the special handles in the current context. Fails if the stream's context is dead.
CUresult find_stream(const void *handle, Stream **stream);
Stream *stream_at(const void *handle);

// The legacy stream and the blocking streams of a context wait for each other.
void follow_implicitly(Stream &stream);
void enqueue(Stream &stream, Item item);
CUresult query(Stream &stream);
CUresult synchronize(Stream &stream);
CUresult synchronize(Device &device);
// These two neither count as a sync nor look at captures.
CUresult wait_until(Stream &stream, uint64_t position);
void drain(Device &device);

CUresult create_event(Device &device, unsigned flags, Event **event);
CUresult destroy_event(const void *handle);
CUresult find_event(const void *handle, Event **event);
CUresult record(Event &event, Stream &stream);
CUresult wait_for(Stream &stream, const Event &event);
CUresult query(Event &event);
CUresult synchronize(Event &event);
CUresult elapsed(const Event &start, const Event &end, float *milliseconds);

// Makes the error sticky, and drops the context's queued work. The other GPUs go the same way, once
// they have finished what was issued before `order`.
void kill_context(Device &device, CUresult error, uint64_t order);
// Lets the GPUs run as far as the oldest queued fault, if there is one.
void reach_queued_fault();
void drop_queues(Device &device);
void destroy_streams_and_events(Device &device);
void destroy_events(Device &device);

// One step of polling: the first look finds the work running, and the second finds it done.
CUresult poll(Stream &stream, uint64_t position, bool seen_before);

} // namespace sim
