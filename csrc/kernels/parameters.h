/* What the host passes to a kernel, and what comes back. Compiled for both. */
#ifndef CUDADBG_PARAMETERS_H
#define CUDADBG_PARAMETERS_H

#include "rule.h"

/* The driver compiles the kernels on first use, and unrolled loops make that take seconds. */
#ifdef __CUDA_ARCH__
#define KEEP_ROLLED _Pragma("unroll 1")
#else
#define KEEP_ROLLED
#endif

enum {
    /* Axes of size 1 are dropped, so an array that needs more has over 2^40 elements. */
    LAYOUT_MAX_AXES = 40,
    VERDICT_SLOTS = 8192,
    /* The blocks of a launch add up their results at a meeting. Each slot has one, and graphs share
     * these others. A launch that has none must be a single block. */
    GRAPH_MEETINGS = 4096,
    NO_MEETING = VERDICT_SLOTS + GRAPH_MEETINGS,
    WARP_THREADS = 32,
    BLOCK_THREADS = 256,
    RESIDENT_BLOCKS = 4, /* on each multiprocessor, which leaves a thread 64 registers */
    VECTOR_BYTES = 16,
    VECTORS_PER_STEP = 4,
};

typedef struct {
    u64 size;
    i64 stride; /* in bytes, never negative */
    i64 weight; /* what one step adds to the row-major position; negative if the axis was flipped */
} Axis;

/* An array rearranged into memory order. An "index" counts elements in that order; a "position"
 * counts them in the row-major order of the shape that the caller passed. */
typedef struct {
    u64 data; /* the lowest address */
    u64 count;
    i64 first_position;
    int rank;                   /* at least 1 */
    int dense;                  /* the elements fill one run of memory */
    Axis axes[LAYOUT_MAX_AXES]; /* innermost first */
} Layout;

/* Whether the elements fill one run of memory, with each one's index equal to its position. */
RULE_FUNCTION int layout_is_row_major(const Layout *layout)
{
    return layout->dense && layout->rank == 1 && layout->axes[0].weight == 1;
}

typedef struct {
    u64 address;
    i64 position;
} Place;

RULE_FUNCTION Place layout_place(const Layout *layout, u64 index)
{
    Place place = {layout->data, layout->first_position};
    KEEP_ROLLED
    for (int i = 0; i < layout->rank; i++) {
        u64 step = index;
        if (i + 1 < layout->rank) {
            u64 size = layout->axes[i].size;
            /* GPUs divide 32-bit numbers several times faster. */
            index = (index | size) >> 32 ? index / size : (unsigned)index / (unsigned)size;
            step -= index * size;
        }
        place.address += step * (u64)layout->axes[i].stride;
        place.position += (i64)step * layout->axes[i].weight;
    }
    return place;
}

RULE_FUNCTION u64 layout_address(const Layout *layout, u64 position)
{
    u64 address = layout->data;
    KEEP_ROLLED
    for (int i = 0; i < layout->rank; i++) {
        u64 size = layout->axes[i].size;
        i64 weight = layout->axes[i].weight;
        u64 step = position / (u64)(weight < 0 ? -weight : weight) % size;
        address += (weight < 0 ? size - 1 - step : step) * (u64)layout->axes[i].stride;
    }
    return address;
}

/* One slot of pinned memory. The kernel fills `tally` and `first_key` only while `failed` is clear,
 * and only the host clears it, so a later replay of a graph cannot erase a failure. */
typedef struct {
    Tally tally;
    i64 first_key;
    u64 failed;
    u64 done; /* the launch's ticket, written last */
} Verdict;

/* A layout as a run of vectors, and the loose elements around it, which are read one by one. */
typedef struct {
    u64 head; /* the loose elements before the first vector */
    u64 vectors;
    u64 loose;   /* the head and the tail */
    u64 start;   /* an aligned address in the array */
    u64 skew;    /* the bytes from `start` to the first vector; 0 unless there is a copy */
    u64 to_copy; /* what to add to `start` for the first vector's address in the copy */
} Split;

/* A Rule for a 32-bit word whose lanes are elements of 8 or 16 bits. A "rank" is a key with its
 * sign bit flipped, which sorts as an unsigned number. The host works these out, since ptxas would
 * do so in every step of a loop to save registers. */
typedef struct {
    unsigned flips;         /* in every lane: what turns an integer's bits into its rank */
    unsigned negative_flip; /* the Rule's, in the lowest lane only */
    unsigned exempt_ranks;  /* in every lane */
    unsigned exempt_marks;  /* the top bit of every lane, or 0 if nothing is exempt */
} PackedRule;

typedef struct {
    Rule rule;
    PackedRule packed;
    u64 verdict; /* device address of the Verdict */
    u64 alarm;   /* device address of a word to set on failure, or 0 */
    u64 copy;    /* device address of a row-major safe copy to write, or 0 */
    u64 ticket;
    u64 slot; /* picks the meeting */
    Split split;
    Layout layout;
} CheckLaunch;

typedef struct {
    i64 cycles;
} SpinLaunch;

typedef struct {
    u64 address;
    u64 value;
} MarkLaunch;

#endif
