// Runs a grid: which block, warp and lanes go next.
#include <algorithm>
#include <list>
#include <utility>

#include "machine.h"

namespace sim::ptx
{

namespace
{

// A warp that has polled memory this often lets the others, and other blocks, have a turn.
constexpr unsigned polls_per_turn = 256;
constexpr unsigned no_step = ~0U;
constexpr char undefined_byte = static_cast<char>(undefined_value);

// Finished blocks, kept so that a launch need not allocate their registers.
auto &spare_blocks = *new std::list<Block>;

Lanes where_guard_holds(const Warp &warp, const Step &step, Lanes lanes)
{
    if (!step.is_guarded) {
        return lanes;
    }
    const Row &guard = warp.read(step.guard);
    Lanes holds = 0;
    for (unsigned lane = 0; lane < warp_lanes; lane++) {
        holds |= static_cast<Lanes>(guard[lane] & 1) << lane;
    }
    return lanes & (step.guard_is_negated ? ~holds : holds);
}

// Runs the lanes that are at one step until they branch, wait, or catch up with other lanes.
void run_lanes(Warp &warp, unsigned at)
{
    Lanes lanes = 0;
    unsigned others_at = no_step;
    each_lane(warp.living & ~warp.at_barrier, [&](unsigned lane) {
        const unsigned next = warp.next_step[lane];
        lanes |= static_cast<Lanes>(next == at) << lane;
        others_at = next > at ? std::min(others_at, next) : others_at;
    });
    warp.parked &= ~lanes;
    const std::vector<Step> &steps = warp.block->run->launch.program->steps;
    for (bool is_last = false; !is_last;) {
        const Step &step = steps[at++];
        is_last = step.steers || at == others_at;
        if (is_last) {
            each_lane(lanes, [&](unsigned lane) { warp.next_step[lane] = at; });
        }
        if (const Lanes chosen = where_guard_holds(warp, step, lanes)) {
            step.action(warp, chosen);
        }
    }
}

// Returns false if its turn ended before every lane had exited or was waiting. The lanes that are
// furthest behind go first, so that lanes which have diverged come together again.
bool run_warp(Warp &warp)
{
    // After a spell of polling, the lanes in front may hold the lock that the others want.
    bool foremost = warp.polls > polls_per_turn;
    warp.polls = foremost ? 0 : warp.polls;
    while (const Lanes ready = warp.living & ~warp.at_barrier & ~warp.parked) {
        unsigned at = foremost ? 0 : no_step;
        each_lane(ready, [&](unsigned lane) {
            at = foremost ? std::max(at, warp.next_step[lane]) : std::min(at, warp.next_step[lane]);
        });
        foremost = false;
        run_lanes(warp, at);
        if (warp.polls > polls_per_turn) {
            return false;
        }
    }
    return true;
}

// Returns false if the block is waiting for another.
bool run_block(Block &block)
{
    for (;;) {
        bool stopped = true;
        for (size_t turn = 0; turn < block.warps.size(); turn++) {
            stopped &=
                run_warp(block.warps[block.backwards ? block.warps.size() - 1 - turn : turn]);
        }
        if (!stopped) {
            return false;
        }
        for (Warp &warp : block.warps) {
            // Threads that wait for each other in different places would hang a real GPU.
            if (warp.living != warp.at_barrier) {
                throw Fault(launch_failed);
            }
            warp.released = std::exchange(warp.at_barrier, 0);
        }
        block.closed = std::exchange(block.open, {});
        if (block.closed.arrived == 0) {
            return true;
        }
    }
}

void set_dimensions(Warp &warp, unsigned lane, Special first, Dim values)
{
    warp.registers[first][lane] = values.x;
    warp.registers[first + 1][lane] = values.y;
    warp.registers[first + 2][lane] = values.z;
}

void start_block(Block &block, Run &run, uint64_t rank, bool backwards)
{
    const Launch &launch = run.launch;
    const Program &program = *launch.program;
    const auto threads = static_cast<unsigned>(volume(launch.block));
    block.run = &run;
    block.backwards = backwards;
    block.open = {};
    block.shared.assign(program.shared_bytes + launch.dynamic_shared_bytes, undefined_byte);
    block.warps.resize((threads + warp_lanes - 1) / warp_lanes);
    const Dim index = unflatten(rank, launch.grid);
    unsigned first = 0;
    for (Warp &warp : block.warps) {
        warp.block = &block;
        warp.registers.resize(std::max<size_t>(warp.registers.size(), program.registers));
        warp.local.assign(program.local_bytes * warp_lanes, undefined_byte);
        warp.next_step = {};
        warp.living = ~0U >> (warp_lanes - std::min(warp_lanes, threads - first));
        warp.at_barrier = warp.released = warp.parked = warp.returning = warp.polls = 0;
        for (unsigned lane = 0; lane < warp_lanes; lane++) {
            set_dimensions(warp, lane, thread_x, unflatten(first + lane, launch.block));
            set_dimensions(warp, lane, block_size_x, launch.block);
            set_dimensions(warp, lane, block_x, index);
            set_dimensions(warp, lane, grid_size_x, launch.grid);
            warp.registers[lane_number][lane] = lane;
        }
        warp.registers[warp_number].fill(first / warp_lanes);
        warp.registers[dynamic_shared_size].fill(launch.dynamic_shared_bytes);
        first += warp_lanes;
    }
}

// Blocks run one at a time and out of order. While one is polling, the lowest that has not
// started joins it: a scan across blocks waits for the blocks before it.
void run_grid(Run &run, std::list<Block> &running)
{
    const uint64_t count = volume(run.launch.grid);
    std::vector<bool> started(count);
    BlockOrder order(count);
    uint64_t lowest = 0;
    for (uint64_t turn = 0; turn < count || !running.empty(); turn++) {
        if (turn < count) {
            uint64_t rank = 0;
            do {
                rank = running.empty() ? order.next() : lowest++;
            } while (started[rank]);
            started[rank] = true;
            if (spare_blocks.empty()) {
                spare_blocks.emplace_back();
            }
            running.splice(running.begin(), spare_blocks, spare_blocks.begin());
            start_block(running.front(), run, rank, turn % 2 == 0);
        }
        for (auto next = running.begin(); next != running.end();) {
            const auto block = next++;
            if (run_block(*block)) {
                spare_blocks.splice(spare_blocks.begin(), running, block);
            }
        }
    }
}

} // namespace

Outcome run(const Launch &launch)
{
    Run run{launch, {}, {}};
    std::list<Block> running;
    try {
        run_grid(run, running);
    } catch (const Fault &fault) {
        run.outcome.fault = fault.code;
    }
    return std::move(run.outcome);
}

} // namespace sim::ptx
