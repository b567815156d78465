// The state of a running kernel. An instruction runs on a warp's lanes together.
#pragma once

#include <array>
#include <exception>
#include <functional>

#include "../device/grid.h"
#include "interpreter.h"

namespace sim::ptx
{

constexpr unsigned warp_lanes = 32;
// What a lane gets where the manual leaves a value undefined.
constexpr uint64_t undefined_value = 0xa5a5a5a5a5a5a5a5;

// A shared or local address is an offset, as it may be kept in 32 bits. Its generic form lies in
// one of these windows, above every host address.
constexpr uint64_t window_bytes = uint64_t{1} << 32;
constexpr uint64_t shared_window = uint64_t{0x7d} << 56;
constexpr uint64_t local_window = uint64_t{0x7e} << 56;
// A kernel's parameters are read as local memory, from this offset on.
constexpr uint64_t first_parameter = window_bytes / 2;

constexpr int illegal_address = 700, failed_assert = 710, misaligned_address = 716,
              launch_failed = 719;

// Thrown to end the launch with one of those codes.
struct Fault : std::exception {
    explicit Fault(int code) : code(code)
    {
    }
    int code;
};

using Lanes = uint32_t; // a bit for each lane
using Row = std::array<uint64_t, warp_lanes>;

// The first registers of every warp. The rest belong to the program.
enum Special : unsigned {
    thread_x,
    thread_y,
    thread_z,
    block_size_x,
    block_size_y,
    block_size_z,
    block_x,
    block_y,
    block_z,
    grid_size_x,
    grid_size_y,
    grid_size_z,
    lane_number,
    warp_number,
    dynamic_shared_size,
    carry_flag,
    discarded, // the operand `_`
    special_count
};

// A register, or a constant that is the same for every warp.
struct Slot {
    const Row *constant;
    unsigned number;
};

struct Block;

struct Warp {
    Block *block;
    std::vector<Row> registers;
    std::vector<char> local;
    std::array<unsigned, warp_lanes> next_step;
    Lanes living;
    Lanes at_barrier, released; // by the block's barrier
    Lanes parked;               // until the other lanes of their member mask arrive
    Lanes returning;            // from a function, to the call that entered it
    unsigned polls;             // reads that may be waiting for another warp or block

    const Row &read(Slot slot) const
    {
        return slot.constant != nullptr ? *slot.constant : registers[slot.number];
    }
};

struct Run {
    const Launch &launch;
    Outcome outcome;
    std::array<Span, 2> checked; // global memory that recent accesses found legal
};

struct Block {
    struct Barrier {
        uint64_t number;
        unsigned arrived, votes;
    };

    Run *run;
    std::vector<Warp> warps;
    std::vector<char> shared;
    Barrier open, closed;
    bool backwards;
};

using Action = std::function<void(Warp &warp, Lanes lanes)>;

struct Step {
    Action action;
    Slot guard;
    bool is_guarded, guard_is_negated;
    bool steers; // it may change where its lanes go next, or make them wait
};

struct Program {
    std::vector<Step> steps;
    std::deque<Row> constants;
    unsigned registers;
    size_t shared_bytes, local_bytes, parameter_bytes;
};

template <class Function>
void each_lane(Lanes lanes, Function function)
{
    for (; lanes != 0; lanes &= lanes - 1) {
        function(static_cast<unsigned>(__builtin_ctz(lanes)));
    }
}

// Makes the lanes run their current step again, when they next run.
inline void repeat_step(Warp &warp, Lanes lanes)
{
    each_lane(lanes, [&](unsigned lane) { warp.next_step[lane]--; });
}

// The commonest size is spelled out, so that it needs no call of memcpy.
inline uint64_t read_bytes(const char *from, size_t bytes)
{
    uint64_t value = 0;
    bytes == sizeof(uint32_t) ? memcpy(&value, from, sizeof(uint32_t))
                              : memcpy(&value, from, bytes);
    return value;
}

inline void write_bytes(char *to, uint64_t value, size_t bytes)
{
    bytes == sizeof(uint32_t) ? memcpy(to, &value, sizeof(uint32_t)) : memcpy(to, &value, bytes);
}

// Checks one lane's access, and says where the bytes are. Throws Fault.
char *locate(Warp &warp, unsigned lane, Space space, uint64_t address, size_t bytes, bool is_store);

} // namespace sim::ptx
