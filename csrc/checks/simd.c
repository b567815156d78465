#include "simd.h"

#include <stddef.h>

#ifdef __x86_64__
#include <immintrin.h>
/* SSE2 has no 64-bit comparison, and the compiler's stand-in is slower than a plain loop. */
#define CAN_COMPARE(bits, vector_bytes) ((bits) < 64 || (vector_bytes) > 16)
#else
#define CAN_COMPARE(bits, vector_bytes) true
#endif

enum { VECTORS_PER_ROUND = 4, PAGE_BYTES = 4096, FEWEST_BYTES_TO_SPLIT = 8 << 20 };

/* A run too long for the cache is read as several parts side by side, as the processor then fetches
 * further ahead. Returns each part's length, or 0. AVX-512 is fast enough without. Parts that were
 * whole pages apart would compete for the same places in the cache. */
static inline ptrdiff_t part_bytes(ptrdiff_t bytes, int vector_bytes)
{
    if (bytes < FEWEST_BYTES_TO_SPLIT || vector_bytes == 64)
        return 0;
    return bytes / VECTORS_PER_ROUND / PAGE_BYTES * PAGE_BYTES - PAGE_BYTES / VECTORS_PER_ROUND;
}

/* rule_rejects for whole vectors. Adding `bias` moves the allowed keys to the bottom of the signed
 * range, so that one comparison tests both ends; an unsigned dtype's flip is such an addition too.
 * A rule without an exemption exempts an allowed value instead, which saves a branch. */
/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define DEFINE_SCANNER(name, target, way, vector_bytes, bits, is_float)                            \
    target static bool name(const char *data, size_t count, const Rule *rule)                      \
    {                                                                                              \
        typedef int##bits##_t Lane;                                                                \
        typedef Lane Signed __attribute__((vector_size(vector_bytes)));                            \
        typedef uint##bits##_t Unsigned __attribute__((vector_size(vector_bytes)));                \
        if (count * sizeof(Lane) < vector_bytes || !CAN_COMPARE(bits, vector_bytes))               \
            return scan_one_by_one(data, count, sizeof(Lane), rule);                               \
        const u64 bottom = 1ULL << (bits - 1);                                                     \
        const uint##bits##_t bias = (uint##bits##_t)(bottom + (u64)rule->flip - (u64)rule->low);   \
        const Signed none = {0};                                                                   \
        const Signed limit = none + (Lane)(bottom + (u64)rule->high - (u64)rule->low);             \
        const Signed exempt =                                                                      \
            none + (Lane)rule_key(rule, rule->has_exempt ? rule->exempt : rule->low);              \
        const Lane negative_flip = (Lane)rule->negative_flip;                                      \
        const ptrdiff_t round_bytes = VECTORS_PER_ROUND * vector_bytes;                            \
        const char *end = data + count * sizeof(Lane);                                             \
        Signed seen[VECTORS_PER_ROUND] = {way##_START, way##_START, way##_START, way##_START};     \
        SCAN_VECTOR(seen[0], data, way, is_float, bits);                                           \
        /* A load that straddles two cache lines costs two. Scanning twice does no harm. */        \
        data += (0 - (uintptr_t)data) % vector_bytes / sizeof(Lane) * sizeof(Lane);                \
        const ptrdiff_t part = part_bytes(end - data, vector_bytes);                               \
        for (ptrdiff_t at = 0; at < part; at += vector_bytes) {                                    \
            for (ptrdiff_t i = 0; i < VECTORS_PER_ROUND; i++)                                      \
                SCAN_VECTOR(seen[i], data + i * part + at, way, is_float, bits);                   \
        }                                                                                          \
        for (data += VECTORS_PER_ROUND * part; end - data >= round_bytes; data += round_bytes) {   \
            for (size_t i = 0; i < VECTORS_PER_ROUND; i++)                                         \
                SCAN_VECTOR(seen[i], data + i * vector_bytes, way, is_float, bits);                \
        }                                                                                          \
        for (; end - data > vector_bytes; data += vector_bytes)                                    \
            SCAN_VECTOR(seen[0], data, way, is_float, bits);                                       \
        SCAN_VECTOR(seen[1], end - vector_bytes, way, is_float, bits);                             \
        Signed bad =                                                                               \
            way##_BAD(seen[0]) | way##_BAD(seen[1]) | way##_BAD(seen[2]) | way##_BAD(seen[3]);     \
        u64 words[vector_bytes / 8];                                                               \
        u64 any = 0;                                                                               \
        memcpy(words, &bad, vector_bytes);                                                         \
        for (size_t i = 0; i < vector_bytes / 8; i++)                                              \
            any |= words[i];                                                                       \
        return any != 0;                                                                           \
    }

#define SCAN_VECTOR(seen, address, way, is_float, bits)                                            \
    do {                                                                                           \
        Signed loaded;                                                                             \
        memcpy(&loaded, address, sizeof loaded);                                                   \
        Signed key = is_float ? RULE_KEY(loaded, 0, negative_flip, bits - 1) : loaded;             \
        Signed biased = (Signed)((Unsigned)key + bias);                                            \
        seen = way##_ADD(seen, is_float, bits);                                                    \
    } while (0)

/* One way to remember what was seen: a flag in each lane. */
#define FLAGS_START none
#define FLAGS_ADD(seen, is_float, bits)                                                            \
    (seen | (is_float ? biased > limit : (biased > limit) & (loaded != exempt)))
#define FLAGS_BAD(seen) seen

/* With AVX-512's masks, a running maximum is a fifth faster. */
#define MAXIMUM_START limit
#define MAXIMUM_ADD(seen, is_float, bits)                                                          \
    (Signed)(is_float ? _mm512_max_epi##bits((__m512i)seen, (__m512i)biased)                       \
                      : _mm512_mask_max_epi##bits(                                                 \
                            (__m512i)seen,                                                         \
                            _mm512_cmpneq_epi##bits##_mask((__m512i)loaded, (__m512i)exempt),      \
                            (__m512i)seen, (__m512i)biased))
#define MAXIMUM_BAD(seen) (seen > limit)

#define DEFINE_SCANNERS(set, target, way, vector_bytes)                                            \
    DEFINE_SCANNER(set##_int8, target, way, vector_bytes, 8, false)                                \
    DEFINE_SCANNER(set##_int16, target, way, vector_bytes, 16, false)                              \
    DEFINE_SCANNER(set##_int32, target, way, vector_bytes, 32, false)                              \
    DEFINE_SCANNER(set##_int64, target, way, vector_bytes, 64, false)                              \
    DEFINE_SCANNER(set##_float16, target, way, vector_bytes, 16, true)                             \
    DEFINE_SCANNER(set##_float32, target, way, vector_bytes, 32, true)                             \
    DEFINE_SCANNER(set##_float64, target, way, vector_bytes, 64, true)
/* NOLINTEND(bugprone-macro-parentheses) */

#define SCANNERS(set)                                                                              \
    {set##_int8, set##_int16, set##_int32, set##_int64},                                           \
    {                                                                                              \
        NULL, set##_float16, set##_float32, set##_float64                                          \
    }

static inline bool scan_one_by_one(const char *data, size_t count, int bytes, const Rule *rule)
{
    bool bad = false;
    for (size_t i = 0; i < count; i++)
        bad |= rule_rejects(rule, rule_key(rule, load_element(data + i * (size_t)bytes, bytes)));
    return bad;
}

/* 16-byte vectors are NEON on aarch64 and SSE2 on x86-64; elsewhere the compiler lowers them. */
DEFINE_SCANNERS(portable, , FLAGS, 16)
#ifdef __x86_64__
DEFINE_SCANNERS(avx2, __attribute__((target("avx2"))), FLAGS, 32)
DEFINE_SCANNERS(avx512, __attribute__((target("avx512f,avx512bw,avx512dq"))), MAXIMUM, 64)
#endif

typedef struct {
    const char *name;
    Scanner integers[4], floats[4]; /* by log2 of the element's size */
} InstructionSet;

/* Each needs more of the processor than the one before. */
static const InstructionSet sets[] = {
    {"portable", SCANNERS(portable)},
#ifdef __x86_64__
    {"avx2", SCANNERS(avx2)},
    {"avx512", SCANNERS(avx512)},
#endif
};

static int supported = 1;
static const InstructionSet *chosen = sets;

void simd_init(void)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2"))
        supported =
            __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") ? 3 : 2;
#endif
    chosen = &sets[supported - 1];
}

Scanner simd_scanner(const Dtype *dtype)
{
    int width = __builtin_ctz((unsigned)dtype->bytes);
    return dtype->kind == KIND_FLOAT ? chosen->floats[width] : chosen->integers[width];
}

/* choose_simd(name) -> whether this processor has that set. It lets each one be compared. */
static PyObject *choose_simd(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *name = NULL;
    if (!PyArg_ParseTuple(args, "z", &name))
        return NULL;
    for (int i = supported - 1; i >= 0; i--) {
        if (!name || strcmp(sets[i].name, name) == 0) {
            chosen = &sets[i];
            Py_RETURN_TRUE;
        }
    }
    Py_RETURN_FALSE;
}

PyMethodDef simd_methods[] = {
    {"choose_simd", choose_simd, METH_VARARGS, NULL},
    {0},
};
