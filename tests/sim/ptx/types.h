// PTX's fundamental types, and how their values are held in 64 bits.
#pragma once

#include <cstdint>
#include <cstring>
#include <string_view>

namespace sim::ptx
{

struct Type {
    enum class Kind : uint8_t { predicate, untyped, unsigned_integer, signed_integer, real };

    Kind kind;
    unsigned bits;
    unsigned packed = 1; // values in one register: 2 for f16x2
    unsigned exponent_bits = 0, fraction_bits = 0;

    bool is_signed() const
    {
        return kind == Kind::signed_integer;
    }
    bool is_real() const
    {
        return kind == Kind::real;
    }
    unsigned bytes() const
    {
        return bits * packed / 8;
    }
    uint64_t mask() const
    {
        return ~uint64_t{0} >> (64 - bits);
    }
    // The value in the low bits, sign- or zero-extended. A register's other bits mean nothing.
    uint64_t extend(uint64_t value) const
    {
        const uint64_t sign = is_signed() ? uint64_t{1} << (bits - 1) : 0;
        return ((value & mask()) ^ sign) - sign;
    }
    // Both must be extended.
    bool less(uint64_t a, uint64_t b) const
    {
        return is_signed() ? static_cast<int64_t>(a) < static_cast<int64_t>(b) : a < b;
    }
};

constexpr Type predicate{Type::Kind::predicate, 1};
constexpr Type u32{Type::Kind::unsigned_integer, 32};
constexpr Type u64{Type::Kind::unsigned_integer, 64};
constexpr Type f32{Type::Kind::real, 32, 1, 8, 23};

// By its name without the dot; null if it is no type.
const Type *find_type(std::string_view name);

template <class To, class From>
To reinterpret(From from)
{
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

double widen_short(uint64_t bits, const Type &type);
uint64_t narrow_short(double value, const Type &type);

// Exact, since a double holds every value of every real type.
inline double widen(uint64_t bits, const Type &type)
{
    if (type.fraction_bits == f32.fraction_bits) {
        return reinterpret<float>(static_cast<uint32_t>(bits));
    }
    return type.bits == 64 ? reinterpret<double>(bits) : widen_short(bits, type);
}

// Rounds in the host's current direction.
inline uint64_t narrow(double value, const Type &type)
{
    if (type.fraction_bits == f32.fraction_bits) {
        constexpr uint64_t canonical_nan = 0x7fffffff;
        return value != value ? canonical_nan : reinterpret<uint32_t>(static_cast<float>(value));
    }
    return type.bits == 64 ? reinterpret<uint64_t>(value) : narrow_short(value, type);
}

// What .ftz does: a subnormal becomes a zero of its sign.
inline uint64_t flush_subnormal(uint64_t bits, const Type &type)
{
    const uint64_t sign = uint64_t{1} << (type.bits - 1);
    const bool has_exponent = (bits & (sign - 1)) >> (type.bits - 1 - type.exponent_bits) != 0;
    return has_exponent ? bits : bits & sign;
}

} // namespace sim::ptx
