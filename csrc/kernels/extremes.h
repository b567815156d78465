/* One GPU thread's smallest and largest key, the exempt one left out. min() is above max() until a
 * key has been added. Both kinds copy their rule, or the compiler loads it again in every step. */
#ifndef CUDADBG_EXTREMES_H
#define CUDADBG_EXTREMES_H

#include "parameters.h"

#define DEVICE_METHOD __device__ __forceinline__

template <typename Word>
struct alignas(VECTOR_BYTES) Vector {
    static constexpr int WORDS = VECTOR_BYTES / sizeof(Word);
    Word words[WORDS];
};

/* For elements of 32 and 64 bits, which are compared at their own width. */
template <typename Signed>
struct WideExtremes {
    using Element = Signed;
    using Word = Signed;
    static constexpr int BITS = 8 * sizeof(Element);
    const Element flip, negative_flip, exempt;
    const bool has_exempt;
    Element smallest = (Element)(~0ULL >> (65 - BITS));
    Element largest = ~smallest;

    DEVICE_METHOD explicit WideExtremes(const CheckLaunch &launch)
        : flip((Element)launch.rule.flip), negative_flip((Element)launch.rule.negative_flip),
          exempt((Element)launch.rule.exempt), has_exempt(launch.rule.has_exempt)
    {
    }

    DEVICE_METHOD void add(Element bits)
    {
        Element key = RULE_KEY(bits, flip, negative_flip, BITS - 1);
        if (!has_exempt || key != exempt) {
            smallest = key < smallest ? key : smallest;
            largest = key > largest ? key : largest;
        }
    }

    DEVICE_METHOD void add(const Vector<Word> &vector)
    {
        for (Word word : vector.words)
            add(word);
    }

    DEVICE_METHOD i64 min() const
    {
        return smallest;
    }

    DEVICE_METHOD i64 max() const
    {
        return largest;
    }
};

/* For elements of 8 and 16 bits, which are handled a 32-bit word at a time, as its lanes.
 *
 * Each lane's rank is moved to a word of its own. An exempt one also gets that word's top bit, so
 * an unsigned minimum and a signed maximum both pass over it with no test. */
template <typename Signed>
struct PackedExtremes {
    using Element = Signed;
    using Word = unsigned;
    static constexpr int BITS = 8 * sizeof(Element);
    static constexpr unsigned SIGN = 1U << (BITS - 1);
    static constexpr unsigned LANE = 2 * SIGN - 1;
    static constexpr unsigned ONES = ~0U / LANE; /* 1 in every lane */
    static constexpr unsigned SIGNS = SIGN * ONES;
    const PackedRule rule;
    unsigned smallest = ~0U;
    int largest = -1;

    DEVICE_METHOD explicit PackedExtremes(const CheckLaunch &launch) : rule(launch.packed)
    {
    }

    /* RULE_KEY in every lane. No float has 8 bits. */
    DEVICE_METHOD unsigned ranks_of(unsigned word) const
    {
        unsigned negatives = BITS > 8 ? word >> (BITS - 1) & ONES : 0;
        return word ^ rule.flips ^ negatives * rule.negative_flip;
    }

    /* SIGN in each lane that is exempt, and 0 in the others. */
    DEVICE_METHOD unsigned exempt_lanes(unsigned ranks) const
    {
        unsigned differences = ranks ^ rule.exempt_ranks;
        /* A lane's top bit outlives the subtraction only if its other bits are all clear. */
        return (SIGNS - (differences & ~SIGNS)) & ~differences & rule.exempt_marks;
    }

    template <int LANES>
    DEVICE_METHOD void add_lanes(unsigned word)
    {
        unsigned ranks = ranks_of(word);
        unsigned exempt = exempt_lanes(ranks);
        for (int lane = 0; lane < LANES; lane++) {
            /* Each digit picks a byte: 0 to 3 of `ranks`, or 4 to 7 of `exempt`. */
            unsigned picks = BITS == 8 ? 0x4440 + 0x1111 * lane : 0x5510 + 0x2222 * lane;
            unsigned rank = __byte_perm(ranks, exempt, picks);
            smallest = rank < smallest ? rank : smallest;
            largest = (int)rank > largest ? (int)rank : largest;
        }
    }

    DEVICE_METHOD void add(Element bits)
    {
        add_lanes<1>((unsigned)bits & LANE);
    }

    DEVICE_METHOD void add(const Vector<Word> &vector)
    {
        for (Word word : vector.words)
            add_lanes<32 / BITS>(word);
    }

    DEVICE_METHOD i64 min() const
    {
        return (i64)smallest - SIGN;
    }

    DEVICE_METHOD i64 max() const
    {
        return (i64)largest - SIGN;
    }
};

#endif
