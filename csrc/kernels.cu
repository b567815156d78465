/* The device code. Each kernel takes one struct from launch.h. */
#include "launch.h"

/* The build makes a second module without the checks, which the driver compiles at once: a health
 * probe has a deadline. */
#ifndef SMALL_KERNELS_ONLY

#define DEVICE_FUNCTION static __device__ __forceinline__

/* Telling the compiler where the memory is spares each load a look-up of its address space. */
template <typename Element>
DEVICE_FUNCTION Element *in_global_memory(u64 address)
{
#ifdef __CUDA_ARCH__
    /* Unified addressing makes a global address and its generic form the same number. */
    return (Element *)__cvta_global_to_generic(address);
#else
    return (Element *)address;
#endif
}

/* Where the blocks of one launch meet. The last block to arrive leaves it zeroed for the next. */
struct Meeting {
    Tally tally;
    u64 arrived;
};

struct alignas(VECTOR_BYTES) Vector {
    u64 low, high;
};

/* One thread's smallest and largest key. Key is 32 bits wide where the element fits, as GPUs
 * emulate 64-bit comparisons. */
template <typename Element, typename Key>
struct Extremes {
    static constexpr Key LARGEST = (Key)(~0ULL >> (65 - 8 * sizeof(Key)));
    Key min = LARGEST;
    Key max = ~LARGEST;

    __device__ __forceinline__ void add(const Rule &rule, Element bits)
    {
        Key key = RULE_KEY((Key)bits, (Key)rule.flip, (Key)rule.negative_flip, 8 * sizeof(Key) - 1);
        if (!rule.has_exempt || key != (Key)rule.exempt) {
            min = key < min ? key : min;
            max = key > max ? key : max;
        }
    }

    __device__ __forceinline__ void add(const Rule &rule, Vector vector)
    {
        for (unsigned shift = 0; shift < 64; shift += 8 * sizeof(Element)) {
            add(rule, (Element)(vector.low >> shift));
            add(rule, (Element)(vector.high >> shift));
        }
    }
};

/* How a launch's elements are shared out: aligned vectors, and the loose elements around them.
 * Everything in a layout with gaps is loose. */
template <typename Element>
struct Share {
    static constexpr u64 LANES = VECTOR_BYTES / sizeof(Element);
    u64 thread, threads;
    u64 head = 0;
    u64 vectors = 0;
    u64 loose;

    __device__ __forceinline__ explicit Share(const Layout &layout)
        : thread((u64)blockIdx.x * blockDim.x + threadIdx.x), threads((u64)gridDim.x * blockDim.x)
    {
        if (layout.dense) {
            head = (0 - layout.data) % VECTOR_BYTES / sizeof(Element);
            head = head < layout.count ? head : layout.count;
            vectors = (layout.count - head) / LANES;
        }
        loose = layout.count - vectors * LANES;
    }

    __device__ __forceinline__ u64 index_of_loose(u64 i) const
    {
        return i < head ? i : i + vectors * LANES;
    }
};

template <typename Element>
DEVICE_FUNCTION Element load(const Layout &layout, u64 index)
{
    return *in_global_memory<Element>(layout.dense ? layout.data + index * sizeof(Element)
                                                   : layout_place(&layout, index).address);
}

/* The pass that every check pays for. */
template <typename Element, typename Key>
DEVICE_FUNCTION Extremes<Element, Key> find_extremes(const CheckLaunch &launch)
{
    const Share<Element> share(launch.layout);
    const Vector *vectors =
        in_global_memory<Vector>(launch.layout.data + share.head * sizeof(Element));
    Extremes<Element, Key> extremes;
    u64 i = share.thread;
    KEEP_ROLLED
    for (; i + (VECTORS_PER_STEP - 1) * share.threads < share.vectors;
         i += VECTORS_PER_STEP * share.threads) {
        /* Loading them all first keeps several requests in flight. */
        Vector loaded[VECTORS_PER_STEP];
        for (int k = 0; k < VECTORS_PER_STEP; k++)
            loaded[k] = vectors[i + k * share.threads];
        for (int k = 0; k < VECTORS_PER_STEP; k++)
            extremes.add(launch.rule, loaded[k]);
    }
    KEEP_ROLLED
    for (; i < share.vectors; i += share.threads)
        extremes.add(launch.rule, vectors[i]);
    KEEP_ROLLED
    for (i = share.thread; i < share.loose; i += share.threads)
        extremes.add(launch.rule, load<Element>(launch.layout, share.index_of_loose(i)));
    return extremes;
}

/* Goes over the same elements one by one: for a thread that holds a bad one, or to write a copy. */
template <typename Element>
DEVICE_FUNCTION void examine(const CheckLaunch &launch, Tally &tally)
{
    const Share<Element> share(launch.layout);
    auto visit = [&](u64 index) {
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
    for (u64 i = share.thread; i < share.vectors; i += share.threads) {
        u64 end = share.head + (i + 1) * share.LANES;
        KEEP_ROLLED
        for (u64 index = end - share.LANES; index < end; index++)
            visit(index);
    }
    KEEP_ROLLED
    for (u64 i = share.thread; i < share.loose; i += share.threads)
        visit(share.index_of_loose(i));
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
        __threadfence_system();
        verdict->failed = 1;
        __threadfence_system();
    }
    verdict->done = launch.ticket;
    /* The next kernel may fault on this very value: the verdict must be in host memory by then. */
    __threadfence_system();
}

template <typename Element, typename Key>
DEVICE_FUNCTION void check(const CheckLaunch &launch, Meeting &meeting)
{
    __shared__ Tally block_tally;
    if (threadIdx.x == 0)
        block_tally = Tally{};

    Tally tally = {};
    bool needs_examining = launch.copy != 0;
    if (!needs_examining) {
        Extremes<Element, Key> extremes = find_extremes<Element, Key>(launch);
        needs_examining = extremes.min < launch.rule.low || extremes.max > launch.rule.high;
        if (!needs_examining && extremes.min <= extremes.max) {
            tally.peaks[PEAK_GOOD_MIN] = peak_of_min(extremes.min);
            tally.peaks[PEAK_GOOD_MAX] = peak_of_max(extremes.max);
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

__device__ Meeting meetings[VERDICT_SLOTS];

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, RESIDENT_BLOCKS)
    cudadbg_check_8(CheckLaunch launch)
{
    check<signed char, int>(launch, meetings[launch.slot]);
}

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, RESIDENT_BLOCKS)
    cudadbg_check_16(CheckLaunch launch)
{
    check<short, int>(launch, meetings[launch.slot]);
}

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, RESIDENT_BLOCKS)
    cudadbg_check_32(CheckLaunch launch)
{
    check<int, int>(launch, meetings[launch.slot]);
}

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, RESIDENT_BLOCKS)
    cudadbg_check_64(CheckLaunch launch)
{
    check<i64, i64>(launch, meetings[launch.slot]);
}

#endif /* SMALL_KERNELS_ONLY */

/* Bounded by the clock alone: waiting for the host would deadlock under CUDA_LAUNCH_BLOCKING. */
extern "C" __global__ void cudadbg_spin(SpinLaunch launch)
{
    i64 start = clock64();
    while (clock64() - start < launch.cycles) {
    }
}

/* The recorder's marker, for drivers that refuse stream writes. */
extern "C" __global__ void cudadbg_mark(MarkLaunch launch)
{
    *(volatile unsigned *)launch.address = (unsigned)launch.value;
    __threadfence_system();
}
