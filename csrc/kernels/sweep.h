/* The pass that every GPU check pays for: it finds each thread's extremes, and writes the safe copy
 * as if nothing were bad. tools/instruction-counts shows what its loops compile to. */
#ifndef CUDADBG_SWEEP_H
#define CUDADBG_SWEEP_H

#include "extremes.h"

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

DEVICE_FUNCTION u64 thread_in_grid()
{
    return (u64)blockIdx.x * blockDim.x + threadIdx.x;
}

DEVICE_FUNCTION u64 threads_in_grid()
{
    return (u64)gridDim.x * blockDim.x;
}

template <typename Element>
DEVICE_FUNCTION u64 index_of_loose(const Split &split, u64 i)
{
    return i < split.head ? i : i + split.vectors * (VECTOR_BYTES / sizeof(Element));
}

template <typename Element>
DEVICE_FUNCTION Element load(const Layout &layout, u64 index)
{
    return *in_global_memory<Element>(layout.dense ? layout.data + index * sizeof(Element)
                                                   : layout_place(&layout, index).address);
}

/* The vector that starts `skew` bytes into `low` and ends in `high`. Words move by selection, since
 * an array with a variable index would be put on the stack. */
template <typename Element, typename Word>
DEVICE_FUNCTION Vector<Word> straddling(Vector<Word> low, Vector<Word> high, unsigned skew)
{
    if constexpr (sizeof(Word) == 8) {
        return {{low.words[1], high.words[0]}};
    } else {
        Word words[] = {low.words[0],  low.words[1],  low.words[2],  low.words[3],
                        high.words[0], high.words[1], high.words[2], high.words[3]};
        for (int i = 0; i < 6; i++)
            words[i] = skew & 8 ? words[i + 2] : words[i];
        for (int i = 0; i < 5; i++)
            words[i] = skew & 4 ? words[i + 1] : words[i];
        if constexpr (sizeof(Element) < 4) {
            for (int i = 0; i < 4; i++)
                words[i] = __funnelshift_r(words[i], words[i + 1], skew % 4 * 8);
        }
        return {{words[0], words[1], words[2], words[3]}};
    }
}

enum class Job { CHECK, COPY, SHIFTED_COPY };

/* One thread's way through the vectors. Neighbouring threads take neighbouring vectors. */
template <typename Extremes>
struct VectorWalk {
    using Element = typename Extremes::Element;
    using Word = typename Extremes::Word;
    const u64 stride = threads_in_grid() * VECTOR_BYTES;
    const u64 end, to_copy;
    const unsigned skew;
    u64 next;

    DEVICE_METHOD explicit VectorWalk(const Split &split)
        : end(split.start + split.vectors * VECTOR_BYTES), to_copy(split.to_copy),
          skew((unsigned)split.skew), next(split.start + thread_in_grid() * VECTOR_BYTES)
    {
    }

    /* Takes COUNT vectors in each step, while that many are left. */
    template <Job JOB, int COUNT>
    DEVICE_METHOD void take_steps(Extremes &extremes)
    {
        const i64 limit = (i64)(end - (COUNT - 1) * stride); /* can be negative */
        KEEP_ROLLED
        for (; (i64)next < limit; next += COUNT * stride) {
            /* Loading them all first keeps several requests in flight. */
            Vector<Word> loaded[COUNT];
            for (int k = 0; k < COUNT; k++) {
                const Vector<Word> *at = in_global_memory<Vector<Word>>(next + k * stride);
                if constexpr (JOB == Job::SHIFTED_COPY)
                    loaded[k] = straddling<Element>(at[0], at[1], skew);
                else
                    loaded[k] = at[0];
            }
            for (int k = 0; k < COUNT; k++) {
                if constexpr (JOB != Job::CHECK)
                    *in_global_memory<Vector<Word>>(next + k * stride + to_copy) = loaded[k];
                extremes.add(loaded[k]);
            }
        }
    }

    template <Job JOB>
    DEVICE_METHOD void take_all(Extremes &extremes)
    {
        /* A shifted vector takes two loads. */
        take_steps<JOB, VECTORS_PER_STEP / (JOB == Job::SHIFTED_COPY ? 2 : 1)>(extremes);
        take_steps<JOB, 1>(extremes);
    }
};

/* With a copy, the layout must be row-major. */
template <typename Extremes>
DEVICE_FUNCTION Extremes sweep(const CheckLaunch &launch)
{
    using Element = typename Extremes::Element;
    Extremes extremes(launch);
    VectorWalk<Extremes> walk(launch.split);
    if (!launch.copy)
        walk.template take_all<Job::CHECK>(extremes);
    else if (!launch.split.skew)
        walk.template take_all<Job::COPY>(extremes);
    else
        walk.template take_all<Job::SHIFTED_COPY>(extremes);
    KEEP_ROLLED
    for (u64 i = thread_in_grid(); i < launch.split.loose; i += threads_in_grid()) {
        u64 index = index_of_loose<Element>(launch.split, i);
        Element bits = load<Element>(launch.layout, index);
        extremes.add(bits);
        if (launch.copy)
            in_global_memory<Element>(launch.copy)[index] = bits;
    }
    return extremes;
}

#endif
