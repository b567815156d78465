/* The device code. Each kernel takes one struct from launch.h. */
#include "parameters.h"

/* The build makes a second module without the checks, which the driver compiles at once: a health
 * probe has a deadline. */
#ifndef SMALL_KERNELS_ONLY

#include "survey.h"
#include "sweep.h"

/* Where the blocks of one launch meet. The last block to arrive leaves it zeroed for the next. */
struct Meeting {
    Tally tally;
    u64 arrived;
};

/* Goes over a thread's elements one by one, and writes them to the copy if there is one. They must
 * be the elements that sweep() gives it: only its own stores are sure to land in order. */
template <typename Element>
DEVICE_FUNCTION void examine(const CheckLaunch &launch, Tally &tally)
{
    constexpr u64 LANES = VECTOR_BYTES / sizeof(Element);
    const Split &split = launch.split;
    auto scope = [&](u64 index) {
        Element bits = load<Element>(launch.layout, index);
        bool bad = tally_add(&tally, &launch.rule, rule_key(&launch.rule, bits));
        if (!bad && !launch.copy)
            return;
        i64 position = layout_place(&launch.layout, index).position;
        if (bad)
            tally_raise(&tally, PEAK_FIRST, peak_of_min(position));
        if (launch.copy)
            ((Element *)launch.copy)[position] = bad ? (Element)launch.rule.substitute : bits;
    };
    KEEP_ROLLED
    for (u64 i = thread_in_grid(); i < split.vectors; i += threads_in_grid()) {
        u64 end = split.head + (i + 1) * LANES;
        KEEP_ROLLED
        for (u64 index = end - LANES; index < end; index++)
            scope(index);
    }
    KEEP_ROLLED
    for (u64 i = thread_in_grid(); i < split.loose; i += threads_in_grid())
        scope(index_of_loose<Element>(split, i));
}

/* When nothing is bad only the good extremes are set, so the other fields are skipped. */
DEVICE_FUNCTION void merge_across_warp(Tally &tally, bool any_bad)
{
    KEEP_ROLLED
    for (int distance = WARP_THREADS / 2; distance > 0; distance /= 2) {
        for (int which = 0; which < PEAK_COUNT; which++) {
            if (any_bad || which <= PEAK_GOOD_MAX)
                tally_raise(&tally, which, __shfl_xor_sync(~0U, tally.peaks[which], distance));
        }
        if (any_bad) {
            tally.bad += __shfl_xor_sync(~0U, tally.bad, distance);
            tally.nans += __shfl_xor_sync(~0U, tally.nans, distance);
        }
    }
}

DEVICE_FUNCTION void merge_atomically(Tally &total, const Tally &part)
{
    for (int which = 0; which < PEAK_COUNT; which++) {
        if (part.peaks[which])
            atomicMax(&total.peaks[which], part.peaks[which]);
    }
    if (part.bad) {
        atomicAdd(&total.bad, part.bad);
        atomicAdd(&total.nans, part.nans);
    }
}

/* Called by one thread of each block. True for the last to arrive, whose `tally` is then the sum.
 */
DEVICE_FUNCTION bool merge_across_grid(Meeting &meeting, Tally &tally)
{
    merge_atomically(meeting.tally, tally);
    __threadfence();
    if (atomicAdd(&meeting.arrived, 1ULL) != gridDim.x - 1)
        return false;
    __threadfence();
    tally.bad = atomicExch(&meeting.tally.bad, 0ULL);
    tally.nans = atomicExch(&meeting.tally.nans, 0ULL);
    for (int which = 0; which < PEAK_COUNT; which++)
        tally.peaks[which] = atomicExch(&meeting.tally.peaks[which], 0ULL);
    atomicExch(&meeting.arrived, 0ULL);
    /* Once the host sees the verdict, it may give this slot to a launch on another stream. */
    __threadfence();
    return true;
}

template <typename Element>
DEVICE_FUNCTION void publish(const CheckLaunch &launch, const Tally &tally)
{
    volatile Verdict *verdict = (volatile Verdict *)launch.verdict;
    if (tally.bad && !verdict->failed) {
        u64 first = layout_address(&launch.layout, min_of_peak(tally.peaks[PEAK_FIRST]));
        verdict->first_key = rule_key(&launch.rule, *(const Element *)first);
        verdict->tally.bad = tally.bad;
        verdict->tally.nans = tally.nans;
        for (int which = 0; which < PEAK_COUNT; which++)
            verdict->tally.peaks[which] = tally.peaks[which];
        /* The host reads the fields above as soon as it sees `failed`. */
        __threadfence_system();
        verdict->failed = 1;
        /* It takes `done` without `failed` for a pass. And the next kernel may fault on this very
         * value: the failure must be in host memory by then. */
        __threadfence_system();
        if (launch.alarm)
            *(u64 *)launch.alarm = 1;
    }
    /* A pass needs no fence, as the host reads nothing else. The kernel's end flushes this store,
     * and if a fault loses it, the host's wait ends with that fault. */
    verdict->done = launch.ticket;
}

template <typename Extremes>
DEVICE_FUNCTION void check(const CheckLaunch &launch, Meeting &meeting)
{
    using Element = typename Extremes::Element;
    __shared__ Tally block_tally;
    if (threadIdx.x == 0)
        block_tally = Tally{};

    Tally tally = {};
    bool needs_examining = launch.copy && !layout_is_row_major(&launch.layout);
    if (!needs_examining) {
        Extremes extremes = sweep<Extremes>(launch);
        needs_examining = extremes.min() < launch.rule.low || extremes.max() > launch.rule.high;
        if (!needs_examining && extremes.min() <= extremes.max()) {
            tally.peaks[PEAK_GOOD_MIN] = peak_of_min(extremes.min());
            tally.peaks[PEAK_GOOD_MAX] = peak_of_max(extremes.max());
        }
    }
    if (needs_examining)
        examine<Element>(launch, tally);

    /* A clean block still reports its extremes, unless it is alone: another may have failed. */
    bool any_bad = __syncthreads_or(tally.bad != 0);
    if (any_bad || gridDim.x > 1) {
        merge_across_warp(tally, any_bad);
        if (threadIdx.x % WARP_THREADS == 0)
            merge_atomically(block_tally, tally);
        __syncthreads();
    }
    if (threadIdx.x != 0)
        return;
    tally = block_tally;
    if (gridDim.x == 1 || merge_across_grid(meeting, tally))
        publish<Element>(launch, tally);
}

__device__ Meeting meetings[NO_MEETING + 1];

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, RESIDENT_BLOCKS)
    cudadbg_check_8(CheckLaunch launch)
{
    check<PackedExtremes<signed char>>(launch, meetings[launch.slot]);
}

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, RESIDENT_BLOCKS)
    cudadbg_check_16(CheckLaunch launch)
{
    check<PackedExtremes<short>>(launch, meetings[launch.slot]);
}

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, RESIDENT_BLOCKS)
    cudadbg_check_32(CheckLaunch launch)
{
    check<WideExtremes<int>>(launch, meetings[launch.slot]);
}

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, RESIDENT_BLOCKS)
    cudadbg_check_64(CheckLaunch launch)
{
    check<WideExtremes<i64>>(launch, meetings[launch.slot]);
}

template <typename Element>
DEVICE_FUNCTION void survey(const Surveyed &array, unsigned block, Census &census)
{
    constexpr i64 BELOW_SIGN = (i64)(~0ULL >> (65 - 8 * sizeof(Element)));
    const u64 threads = (u64)array.blocks * blockDim.x;
    KEEP_ROLLED
    for (u64 i = (u64)block * blockDim.x + threadIdx.x; i < array.count;
         i += SURVEY_LOADS * threads) {
        /* Loading them all first keeps several requests in flight. */
        u64 offsets[SURVEY_LOADS];
        Element loaded[SURVEY_LOADS];
        for (int k = 0; k < SURVEY_LOADS; k++) {
            u64 index = i + k * threads;
            offsets[k] = surveyed_offset(&array, index < array.count ? index : i);
            loaded[k] = in_global_memory<Element>(array.data)[offsets[k]];
        }
        for (int k = 0; k < SURVEY_LOADS; k++) {
            if (i + k * threads < array.count)
                census_add(&census, loaded[k], BELOW_SIGN, array.infinity, offsets[k]);
        }
    }
}

/* Each block writes its own census to the host, which adds them up. */
extern "C" __global__ void __launch_bounds__(BLOCK_THREADS) cudadbg_survey(SurveyLaunch launch)
{
    __shared__ Census total;
    if (threadIdx.x == 0)
        total = Census{};
    __syncthreads();

    /* NVRTC 12 never finishes compiling this as a `while` loop with no bound. */
    unsigned which = 0, block = blockIdx.x;
    for (unsigned i = 0; i + 1 < SURVEY_ARRAYS; i++) {
        if (which == i && block >= launch.arrays[i].blocks) {
            block -= launch.arrays[i].blocks;
            which++;
        }
    }
    const Surveyed &array = launch.arrays[which];
    Census own = {};
    if (array.bytes == 2)
        survey<short>(array, block, own);
    else if (array.bytes == 4)
        survey<int>(array, block, own);
    else
        survey<i64>(array, block, own);
    for (int i = 0; i < CENSUS_COUNTS; i++) {
        if (own.counts[i])
            atomicAdd(&total.counts[i], own.counts[i]);
    }
    for (int i = 0; i < CENSUS_PEAKS; i++) {
        if (own.peaks[i])
            atomicMax(&total.peaks[i], own.peaks[i]);
    }
    __syncthreads();
    if (threadIdx.x != 0)
        return;

    u64 place = launch.first_place + blockIdx.x;
    volatile CensusSlot *slot = (volatile CensusSlot *)launch.slots + place % CENSUS_SLOTS;
    for (int i = 0; i < CENSUS_COUNTS; i++)
        slot->census.counts[i] = total.counts[i];
    for (int i = 0; i < CENSUS_PEAKS; i++)
        slot->census.peaks[i] = total.peaks[i];
    __threadfence_system();
    slot->done = place + 1;
}

#endif /* SMALL_KERNELS_ONLY */

/* Bounded by the clock alone: waiting for the host would deadlock under CUDA_LAUNCH_BLOCKING. */
extern "C" __global__ void cudadbg_spin(SpinLaunch launch)
{
    i64 start = clock64();
    while (clock64() - start < launch.cycles) {
    }
}

/* The recorder's marker, in graphs and for drivers that refuse stream writes. With no address, it
 * only takes a place in a graph. */
extern "C" __global__ void cudadbg_mark(MarkLaunch launch)
{
    if (!launch.address)
        return;
    *(volatile unsigned *)launch.address = (unsigned)launch.value;
    __threadfence_system();
}
