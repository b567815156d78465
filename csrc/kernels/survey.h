/* The survey: one launch counts the NaNs and infinities of several arrays of floats. Compiled for
 * both host and device. */
#ifndef CUDADBG_SURVEY_H
#define CUDADBG_SURVEY_H

#include "parameters.h"

enum {
    SURVEY_ARRAYS = 12,
    SURVEY_AXES = 5,
    SURVEY_LOADS = 4,
    CENSUS_SLOTS = 1 << 17,
    FIRST_OFFSET_BITS = 62,
};

enum { COUNT_NANS, COUNT_PLUS_INF, COUNT_MINUS_INF, COUNT_ZEROS, CENSUS_COUNTS };
/* As in a Tally, peaks merge by maximum. The first bad element is a NaN if there is any. */
enum { CENSUS_MIN, CENSUS_MAX, CENSUS_FIRST, CENSUS_PEAKS };

typedef struct {
    u64 counts[CENSUS_COUNTS];
    u64 peaks[CENSUS_PEAKS];
} Census;

/* The slots are a ring in pinned memory. A "place" counts them and never wraps. */
typedef struct {
    Census census;
    u64 done; /* the place plus one, written last */
} CensusSlot;

typedef struct {
    u64 data;
    u64 count;
    i64 infinity; /* its bits */
    unsigned blocks;
    unsigned short bytes, rank;
    u64 sizes[SURVEY_AXES], strides[SURVEY_AXES]; /* innermost first, in elements */
} Surveyed;

typedef struct {
    u64 slots;       /* the ring's device address */
    u64 first_place; /* each block has the next */
    Surveyed arrays[SURVEY_ARRAYS];
} SurveyLaunch;

RULE_FUNCTION u64 surveyed_offset(const Surveyed *array, u64 index)
{
    u64 offset = 0;
    KEEP_ROLLED
    for (int i = 0; i + 1 < array->rank; i++) {
        u64 rest = index / array->sizes[i];
        offset += (index - rest * array->sizes[i]) * array->strides[i];
        index = rest;
    }
    return offset + index * array->strides[array->rank - 1];
}

RULE_FUNCTION void census_raise(Census *census, int which, u64 peak)
{
    census->peaks[which] = peak > census->peaks[which] ? peak : census->peaks[which];
}

/* `bits` is the element, sign-extended. */
RULE_FUNCTION void census_add(Census *census, i64 bits, i64 below_sign, i64 infinity, u64 offset)
{
    i64 magnitude = bits & below_sign;
    if (magnitude < infinity) {
        /* NVRTC 12 compiles RULE_KEY wrongly for a constant mask: it drops the shift's sign. */
        i64 key = bits < 0 ? ~magnitude : magnitude;
        census_raise(census, CENSUS_MIN, peak_of_min(key));
        census_raise(census, CENSUS_MAX, peak_of_max(key));
        census->counts[COUNT_ZEROS] += magnitude == 0;
        return;
    }
    u64 is_nan = magnitude > infinity;
    census->counts[COUNT_NANS] += is_nan;
    census->counts[COUNT_PLUS_INF] += !is_nan && bits > 0;
    census->counts[COUNT_MINUS_INF] += !is_nan && bits < 0;
    census_raise(census, CENSUS_FIRST, ((is_nan + 1) << FIRST_OFFSET_BITS) - 1 - offset);
}

RULE_FUNCTION u64 census_first_offset(const Census *census)
{
    return ~census->peaks[CENSUS_FIRST] & ((1ULL << FIRST_OFFSET_BITS) - 1);
}

#endif
