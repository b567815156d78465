// cvt, between every pair of integer and real types.
#include <cmath>

#include "reals.h"

namespace sim::ptx
{

namespace
{

// A long double holds every 64-bit integer exactly.
long double value_of(uint64_t extended, const Type &type)
{
    return type.is_signed() ? static_cast<long double>(static_cast<int64_t>(extended)) : extended;
}

uint64_t clamped(long double value, const Type &type)
{
    const uint64_t highest = type.is_signed() ? type.mask() >> 1 : type.mask();
    const uint64_t lowest = type.is_signed() ? ~highest : 0;
    value = std::clamp(value, value_of(lowest, type), value_of(highest, type));
    return value < 0 ? static_cast<int64_t>(value) : static_cast<uint64_t>(value);
}

Action integer_to_integer(Decoder &decoder, Type to, Type from)
{
    if (decoder.take("sat")) {
        return compute(decoder, [=](uint64_t x) { return clamped(value_of(x, from), to); }, from);
    }
    return compute(decoder, [=](uint64_t x) { return to.extend(x); }, from);
}

Action integer_to_real(Decoder &decoder, RealFormat to, Type from)
{
    const auto convert = [=](uint64_t x) {
        const long double value = value_of(x, from);
        // Going through a double would round a long integer twice.
        return to.write(to.type.bits == 32 ? static_cast<float>(value)
                                           : static_cast<double>(value));
    };
    return with_rounding(take_rounding(decoder), compute(decoder, convert, from));
}

Action real_to_integer(Decoder &decoder, Type to, RealFormat from)
{
    // The manual gives NaN the top bit alone where either type has 64 bits, and otherwise 0.
    const bool is_wide = to.bits == 64 || from.type.bits == 64;
    const uint64_t for_nan = is_wide ? to.extend(uint64_t{1} << (to.bits - 1)) : 0;
    const auto convert = [=](uint64_t x) {
        const double value = from.read(x);
        return std::isnan(value) ? for_nan : clamped(std::nearbyint(value), to);
    };
    return with_rounding(take_rounding(decoder, "i"), compute(decoder, convert, from.type));
}

Action real_to_real(Decoder &decoder, RealFormat to, RealFormat from)
{
    if (const int direction = take_rounding(decoder, "i"); direction != -1) {
        const auto to_whole = [=](uint64_t x) { return to.write(std::nearbyint(from.read(x))); };
        return with_rounding(direction, compute(decoder, to_whole, from.type));
    }
    // Ties go away from zero if the lowest bit, far below those that are kept, is set.
    const uint64_t tie_breaker = decoder.take("rna") ? 1 : 0;
    const auto convert = [=](uint64_t x) {
        const double value = from.read(x);
        const uint64_t nudge = std::isfinite(value) ? tie_breaker : 0;
        return to.write(reinterpret<double>(reinterpret<uint64_t>(value) | nudge));
    };
    const auto convert_pair = [=](uint64_t high, uint64_t low) {
        return convert(high) << 16 | convert(low);
    };
    return with_rounding(take_rounding(decoder),
                         to.type.packed == 1
                             ? compute(decoder, convert, from.type)
                             : compute(decoder, convert_pair, from.type, from.type));
}

} // namespace

Action decode_conversion(Decoder &decoder)
{
    if (!decoder.is("cvt")) {
        return nullptr;
    }
    const Type to = decoder.type();
    const Type from = decoder.type();
    if (!to.is_real() && !from.is_real()) {
        return integer_to_integer(decoder, to, from);
    }
    const bool flushes = decoder.take("ftz"); // it applies to single precision only
    const RealFormat source{from, flushes && from.bits == 32};
    const RealFormat target{to, flushes && to.bits == 32, decoder.take("sat"),
                            decoder.take("relu")};
    if (!from.is_real()) {
        return integer_to_real(decoder, target, from);
    }
    return to.is_real() ? real_to_real(decoder, target, source)
                        : real_to_integer(decoder, to, source);
}

} // namespace sim::ptx
