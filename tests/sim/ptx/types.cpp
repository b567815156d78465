#include "types.h"

#include <algorithm>
#include <cfenv>
#include <cmath>

namespace sim::ptx
{

namespace
{

using Kind = Type::Kind;

struct NamedType {
    std::string_view name;
    Type type;
};

constexpr NamedType types[] = {
    {"pred", predicate},
    {"b8", {Kind::untyped, 8}},
    {"b16", {Kind::untyped, 16}},
    {"b32", {Kind::untyped, 32}},
    {"b64", {Kind::untyped, 64}},
    {"u8", {Kind::unsigned_integer, 8}},
    {"u16", {Kind::unsigned_integer, 16}},
    {"u32", u32},
    {"u64", u64},
    {"s8", {Kind::signed_integer, 8}},
    {"s16", {Kind::signed_integer, 16}},
    {"s32", {Kind::signed_integer, 32}},
    {"s64", {Kind::signed_integer, 64}},
    {"f16", {Kind::real, 16, 1, 5, 10}},
    {"f16x2", {Kind::real, 16, 2, 5, 10}},
    {"bf16", {Kind::real, 16, 1, 8, 7}},
    {"bf16x2", {Kind::real, 16, 2, 8, 7}},
    {"tf32", {Kind::real, 32, 1, 8, 10}},
    {"f32", f32},
    {"f64", {Kind::real, 64, 1, 11, 52}},
};

// Where the fields of a real type lie. Only tf32 has padding, below its fraction.
struct Fields {
    int fraction_bits, bias;
    unsigned padding;
    uint64_t one, infinity; // the implied leading digit; the bits of +inf

    explicit Fields(const Type &type)
        : fraction_bits(static_cast<int>(type.fraction_bits)),
          bias((1 << (type.exponent_bits - 1)) - 1),
          padding(type.bits - 1 - type.exponent_bits - type.fraction_bits),
          one(uint64_t{1} << type.fraction_bits), infinity((2 * bias + 1) * one)
    {
    }
};

} // namespace

const Type *find_type(std::string_view name)
{
    for (const NamedType &entry : types) {
        if (entry.name == name) {
            return &entry.type;
        }
    }
    return nullptr;
}

double widen_short(uint64_t bits, const Type &type)
{
    const Fields fields(type);
    const double sign = (bits >> (type.bits - 1) & 1) != 0 ? -1 : 1;
    const uint64_t magnitude = (bits & type.mask() >> 1) >> fields.padding;
    if (magnitude >= fields.infinity) {
        return magnitude == fields.infinity ? sign * INFINITY : NAN;
    }
    const auto exponent = static_cast<int>(magnitude / fields.one);
    const uint64_t digits = magnitude % fields.one + (exponent != 0 ? fields.one : 0);
    return sign * std::ldexp(digits, std::max(exponent, 1) - fields.bias - fields.fraction_bits);
}

uint64_t narrow_short(double value, const Type &type)
{
    if (std::isnan(value)) {
        return type.mask() >> 1;
    }
    const Fields fields(type);
    const bool negative = std::signbit(value);
    uint64_t magnitude = fields.infinity;
    if (std::isfinite(value)) {
        const int exponent = std::max(std::ilogb(value), 1 - fields.bias);
        const double digits = std::nearbyint(std::ldexp(value, fields.fraction_bits - exponent));
        // The leading digit, and any carry out of the fraction, add to the exponent.
        magnitude = (exponent + fields.bias - 1) * fields.one + static_cast<uint64_t>(fabs(digits));
        if (magnitude >= fields.infinity) {
            const int direction = std::fegetround();
            const bool outwards =
                direction == FE_TONEAREST || direction == (negative ? FE_DOWNWARD : FE_UPWARD);
            magnitude = outwards ? fields.infinity : fields.infinity - 1;
        }
    }
    return static_cast<uint64_t>(negative) << (type.bits - 1) | magnitude << fields.padding;
}

} // namespace sim::ptx
