/* The predicate, compiled for both host and device. NVRTC has no system headers: include none.
 *
 * Every dtype is mapped to a signed "key" of its own width that sorts as its values do, so one
 * integer comparison is exact for all of them. NaNs sort beyond the infinities. */
#ifndef CUDADBG_RULE_H
#define CUDADBG_RULE_H

#ifdef __CUDACC__
#define RULE_FUNCTION static __device__ __forceinline__
#else
#define RULE_FUNCTION static inline
#endif

typedef long long i64;
typedef unsigned long long u64;

#define KEY_TOP_BIT 0x8000000000000000ULL

typedef struct {
    i64 low, high;     /* allowed keys, both included; low > high allows nothing */
    i64 exempt;        /* one more allowed key, if has_exempt */
    i64 has_exempt;    /* as wide as the rest, so that the struct has no padding */
    i64 flip;          /* unsigned dtypes: the sign bit, sign-extended */
    i64 negative_flip; /* floats: every bit below the sign */
    i64 infinity;      /* floats: the key of +inf; integers: the largest key */
    i64 substitute;    /* the bits that replace a bad element in a safe copy */
} Rule;

/* A macro, so that it applies at any width and to SIMD vectors. It is its own inverse. */
#define RULE_KEY(bits, flip, negative_flip, sign_shift)                                            \
    ((bits) ^ (flip) ^ (((bits) >> (sign_shift)) & (negative_flip)))

/* `bits` is the element, sign-extended. */
RULE_FUNCTION i64 rule_key(const Rule *rule, i64 bits)
{
    return RULE_KEY(bits, rule->flip, rule->negative_flip, 63);
}

RULE_FUNCTION int rule_exempts(const Rule *rule, i64 key)
{
    return rule->has_exempt && key == rule->exempt;
}

RULE_FUNCTION int rule_rejects(const Rule *rule, i64 key)
{
    return (key < rule->low || key > rule->high) && !rule_exempts(rule, key);
}

/* What a scan saw. Peaks are encoded so that all of them merge by unsigned maximum and zero means
 * "none": a zeroed Tally is an empty one. Exempt values and NaNs count toward no extreme. */
enum { PEAK_GOOD_MIN, PEAK_GOOD_MAX, PEAK_BAD_MIN, PEAK_BAD_MAX, PEAK_FIRST, PEAK_COUNT };

typedef struct {
    u64 bad, nans;
    u64 peaks[PEAK_COUNT];
} Tally;

RULE_FUNCTION u64 peak_of_max(i64 key)
{
    return (u64)key ^ KEY_TOP_BIT;
}

RULE_FUNCTION u64 peak_of_min(i64 key)
{
    return ~peak_of_max(key);
}

RULE_FUNCTION i64 max_of_peak(u64 peak)
{
    return (i64)(peak ^ KEY_TOP_BIT);
}

RULE_FUNCTION i64 min_of_peak(u64 peak)
{
    return max_of_peak(~peak);
}

RULE_FUNCTION void tally_raise(Tally *tally, int which, u64 peak)
{
    tally->peaks[which] = peak > tally->peaks[which] ? peak : tally->peaks[which];
}

/* Counts one element. Returns whether it is bad; the caller then raises PEAK_FIRST, since a
 * position is costly to work out. */
RULE_FUNCTION int tally_add(Tally *tally, const Rule *rule, i64 key)
{
    if (!rule_rejects(rule, key)) {
        if (!rule_exempts(rule, key)) {
            tally_raise(tally, PEAK_GOOD_MIN, peak_of_min(key));
            tally_raise(tally, PEAK_GOOD_MAX, peak_of_max(key));
        }
        return 0;
    }
    tally->bad++;
    if (key > rule->infinity || key < ~rule->infinity) {
        tally->nans++;
    } else {
        tally_raise(tally, PEAK_BAD_MIN, peak_of_min(key));
        tally_raise(tally, PEAK_BAD_MAX, peak_of_max(key));
    }
    return 1;
}

#endif
