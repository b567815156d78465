// Runs a grid: one block at a time, with a fiber for each thread.
#include "threads.h"

#include <algorithm>
#include <array>

#include "fiber.h"
#include "grid.h"

namespace sim
{

namespace
{

constexpr unsigned warp_threads = 32;
constexpr int launch_failed = 719;
constexpr uint64_t undefined_value = 0xa5a5a5a5a5a5a5a5;

struct GpuThread {
    Fiber fiber;
    Dim index;
    unsigned rank;
    GpuThread *next;
};

struct Line {
    GpuThread *first, *last;

    void join(GpuThread &thread)
    {
        thread.next = nullptr;
        (first != nullptr ? last->next : first) = &thread;
        last = &thread;
    }

    void take_all(Line &other)
    {
        if (other.first != nullptr) {
            (first != nullptr ? last->next : first) = other.first;
            last = other.last;
            other.first = nullptr;
        }
    }
};

// Results are kept for two rounds, as a fast thread may enter the next before a slow one has read.
struct Warp {
    unsigned living, arrived, members, round;
    Line waiting;
    std::array<unsigned, 2> present;
    std::array<std::array<uint64_t, warp_threads>, 2> values;
};

struct Block {
    Dim index;
    unsigned living, arrived, round;
    std::array<bool, 2> votes;
    Line waiting, ready;
};

const KernelRun *launch;
Block block;
std::array<GpuThread, max_block_threads> threads;
std::array<Warp, max_block_threads / warp_threads> warps;
GpuThread *current;
Fiber host;
int outcome;

void give_way(Fiber &from)
{
    GpuThread *next = block.ready.first;
    if (next == nullptr) {
        // Threads that wait for each other at different barriers would hang a real GPU.
        trap(block.living == 0 ? 0 : launch_failed);
    }
    block.ready.first = next->next;
    current = next;
    if (&next->fiber != &from) {
        from.switch_to(next->fiber);
    }
}

void release_block_if_complete()
{
    if (block.arrived != 0 && block.arrived == block.living) {
        block.arrived = 0;
        block.votes[++block.round % 2] = false;
        block.ready.take_all(block.waiting);
    }
}

void release_warp_if_complete(Warp &warp)
{
    if (warp.arrived != 0 && warp.arrived == (warp.members & warp.living)) {
        warp.present[warp.round++ % 2] = warp.arrived;
        warp.arrived = 0;
        block.ready.take_all(warp.waiting);
    }
}

void thread_main()
{
    launch->kernel->call(launch->parameter);
    // As on hardware, nobody waits for a thread that has returned.
    Warp &warp = warps[current->rank / warp_threads];
    warp.living &= ~(1U << current->rank % warp_threads);
    block.living--;
    release_warp_if_complete(warp);
    release_block_if_complete();
    give_way(current->fiber);
}

void run_block(Dim index, bool backwards)
{
    const unsigned count = launch->block.x * launch->block.y * launch->block.z;
    block = {index, count, 0, 0, {}, {}, {}};
    for (unsigned first = 0; first < count; first += warp_threads) {
        Warp &warp = warps[first / warp_threads];
        warp.living = ~0U >> (warp_threads - std::min(warp_threads, count - first));
        warp.arrived = 0;
        warp.waiting = {};
    }
    for (unsigned turn = 0; turn < count; turn++) {
        const unsigned rank = backwards ? count - 1 - turn : turn;
        GpuThread &thread = threads[rank];
        thread.index = unflatten(rank, launch->block);
        thread.rank = rank;
        thread.fiber.prepare(launch->stacks + rank * thread_stack_bytes, thread_stack_bytes,
                             thread_main);
        block.ready.join(thread);
    }
    give_way(host);
}

} // namespace

// Every other block runs its threads backwards.
int run_grid(const KernelRun &run)
{
    launch = &run;
    outcome = 0;
    const uint64_t blocks = volume(run.grid);
    BlockOrder order(blocks);
    for (uint64_t turn = 0; turn < blocks && outcome == 0; turn++) {
        run_block(unflatten(order.next(), run.grid), turn % 2 == 0);
    }
    return outcome;
}

void trap(int code)
{
    outcome = code;
    current->fiber.switch_to(host);
    __builtin_unreachable();
}

Dim thread_index()
{
    return current->index;
}

Dim block_index()
{
    return block.index;
}

Dim block_size()
{
    return launch->block;
}

Dim grid_size()
{
    return launch->grid;
}

bool meet_block(bool vote)
{
    bool &result = block.votes[block.round % 2];
    result |= vote;
    block.arrived++;
    block.waiting.join(*current);
    release_block_if_complete();
    give_way(current->fiber);
    return result;
}

uint64_t exchange_in_warp(unsigned members, uint64_t value, unsigned lane_mask)
{
    const unsigned lane = current->rank % warp_threads;
    Warp &warp = warps[current->rank / warp_threads];
    if ((members >> lane & 1U) == 0 || (warp.arrived != 0 && warp.members != members)) {
        trap(launch_failed);
    }
    const unsigned side = warp.round % 2;
    warp.values[side][lane] = value;
    warp.members = members;
    warp.arrived |= 1U << lane;
    warp.waiting.join(*current);
    release_warp_if_complete(warp);
    give_way(current->fiber);
    const unsigned source = (lane ^ lane_mask) % warp_threads;
    return (warp.present[side] >> source & 1U) != 0 ? warp.values[side][source] : undefined_value;
}

long long cycles()
{
    return clock_cycles();
}

} // namespace sim
