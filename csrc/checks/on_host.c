#include "bad_value.h"
#include "request.h"
#include "simd.h"

enum {
    /* Below this, giving up the GIL could cost far more than the scan. */
    RELEASE_GIL_ELEMENTS = 32768,
    GATHER_BYTES = 4096,
};

typedef struct {
    const Layout *layout;
    const Rule *rule;
    Scanner scanner;
    int bytes;
    bool swapped;
} Scan;

static inline i64 read_bits(const Scan *scan, u64 address, int bytes)
{
    i64 bits = load_element((const char *)(uintptr_t)address, bytes);
    return scan->swapped ? (i64)__builtin_bswap64((u64)bits) >> (64 - 8 * bytes) : bits;
}

/* Copies a row's elements side by side, in native byte order, so that SIMD can scan them. */
static inline bool gathered_has_bad(const Scan *scan, u64 address, Axis row, int bytes)
{
    _Alignas(64) char buffer[GATHER_BYTES];
    while (row.size) {
        u64 count = Py_MIN(row.size, GATHER_BYTES / (u64)bytes);
        for (u64 i = 0; i < count; i++, address += (u64)row.stride) {
            i64 bits = read_bits(scan, address, bytes);
            memcpy(buffer + i * (u64)bytes, &bits, (size_t)bytes); /* little-endian */
        }
        if (scan->scanner(buffer, count, scan->rule))
            return true;
        row.size -= count;
    }
    return false;
}

static bool row_has_bad(const Scan *scan, u64 address, Axis row)
{
    if (row.stride == scan->bytes && !scan->swapped)
        return scan->scanner((const char *)(uintptr_t)address, row.size, scan->rule);
    /* A constant size lets the compiler make a tight loop of each. */
    switch (scan->bytes) {
    case 1:
        return gathered_has_bad(scan, address, row, 1);
    case 2:
        return gathered_has_bad(scan, address, row, 2);
    case 4:
        return gathered_has_bad(scan, address, row, 4);
    default:
        return gathered_has_bad(scan, address, row, 8);
    }
}

static bool has_bad(const Scan *scan)
{
    const Layout *layout = scan->layout;
    Axis row = layout->axes[0];
    if (layout->dense)
        row.size = layout->count;
    for (u64 index = 0; index < layout->count; index += row.size) {
        if (row_has_bad(scan, layout_place(layout, index).address, row))
            return true;
    }
    return false;
}

static Tally examine(const Scan *scan)
{
    const Layout *layout = scan->layout;
    const Rule rule = *scan->rule;
    Axis row = layout->axes[0];
    Tally tally = {0};
    for (u64 index = 0; index < layout->count; index += row.size) {
        Place place = layout_place(layout, index);
        for (u64 i = 0; i < row.size; i++) {
            i64 bits = read_bits(scan, place.address + i * (u64)row.stride, scan->bytes);
            if (tally_add(&tally, &rule, rule_key(&rule, bits)))
                tally_raise(&tally, PEAK_FIRST, peak_of_min(place.position + (i64)i * row.weight));
        }
    }
    return tally;
}

PyObject *check_on_host(const Check *check)
{
    const View *view = &check->view;
    const Layout *layout = &check->launch.layout;
    const Rule *rule = &check->launch.rule;
    Scan scan = {layout, rule, simd_scanner(view->dtype), view->dtype->bytes, view->swapped};

    Tally tally = {0};
    PyThreadState *released = layout->count >= RELEASE_GIL_ELEMENTS ? PyEval_SaveThread() : NULL;
    if (rule->low > rule->high || has_bad(&scan))
        tally = examine(&scan);
    if (released)
        PyEval_RestoreThread(released);
    if (!tally.bad)
        Py_RETURN_NONE;

    u64 first = layout_address(layout, (u64)min_of_peak(tally.peaks[PEAK_FIRST]));
    i64 first_key = rule_key(rule, read_bits(&scan, first, scan.bytes));
    Subject subject;
    if (subject_fill(&subject, check->spec, view, layout) < 0)
        return NULL;
    PyObject *bad_value = bad_value_new(&subject, &tally, first_key);
    subject_clear(&subject);
    return bad_value;
}
