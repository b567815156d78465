// Logic, shifts and bit fields.
#include <algorithm>

#include "decoder.h"

namespace sim::ptx
{

namespace
{

uint64_t low_bits(uint64_t count)
{
    return count >= 64 ? ~uint64_t{0} : (uint64_t{1} << count) - 1;
}

uint64_t bit_length(uint64_t x)
{
    return x == 0 ? 0 : 64 - __builtin_clzll(x);
}

// What is shifted in is the sign, for a signed type. `x` must be extended.
uint64_t shift_right(uint64_t x, uint64_t by, const Type &type)
{
    const uint64_t sign = type.less(x, 0) ? ~uint64_t{0} : 0;
    return by >= 64 ? sign : ((x ^ sign) >> by) ^ sign;
}

uint64_t shift_left(uint64_t x, uint64_t by)
{
    return by >= 64 ? 0 : x << by;
}

Action funnel_shift(Decoder &decoder, Type type)
{
    const bool left = decoder.take_any({"l", "r"}) == "l";
    const bool clamps = decoder.take_any({"clamp", "wrap"}) == "clamp";
    const auto shift = [=](uint64_t low, uint64_t high, uint64_t by) {
        by = clamps ? std::min<uint64_t>(by, 32) : by % 32;
        return (high << 32 | low) >> (left ? 32 - by : by);
    };
    return compute(decoder, shift, type, type, u32);
}

// Each nibble of the selector picks one of eight bytes. Its top bit asks for that byte's sign.
uint64_t permute_bytes(uint64_t low, uint64_t high, uint64_t selector)
{
    uint64_t result = 0;
    for (unsigned index = 0; index < 4; index++, selector >>= 4) {
        const uint64_t byte = (high << 32 | low) >> (selector % 8 * 8) & 0xff;
        result |= ((selector & 8) != 0 ? byte / 0x80 * 0xff : byte) << (8 * index);
    }
    return result;
}

uint64_t look_up_bits(uint64_t a, uint64_t b, uint64_t c, uint64_t table)
{
    uint64_t result = 0;
    for (unsigned row = 0; row < 8; row++) {
        if ((table >> row & 1) != 0) {
            result |=
                ((row & 4) != 0 ? a : ~a) & ((row & 2) != 0 ? b : ~b) & ((row & 1) != 0 ? c : ~c);
        }
    }
    return result;
}

Action extract_field(Decoder &decoder, Type type)
{
    const auto extract = [=](uint64_t x, uint64_t position, uint64_t length) {
        const auto bits = static_cast<unsigned>(std::min<uint64_t>(length % 256, 64));
        return bits == 0 ? 0 : Type{type.kind, bits}.extend(shift_right(x, position % 256, type));
    };
    return compute(decoder, extract, type, u32, u32);
}

uint64_t insert_field(uint64_t field, uint64_t into, uint64_t position, uint64_t length)
{
    const uint64_t mask = shift_left(low_bits(length % 256), position % 256);
    return (into & ~mask) | (shift_left(field, position % 256) & mask);
}

// The highest bit that differs from the sign, or all ones if there is none.
Action find_top_bit(Decoder &decoder, Type type)
{
    const bool as_shift = decoder.take("shiftamt");
    const auto find = [=](uint64_t x) {
        const uint64_t length = bit_length(type.less(x, 0) ? ~x : x);
        return as_shift && length != 0 ? type.bits - length : length - 1;
    };
    return compute(decoder, find, type);
}

Action reverse_bits(Decoder &decoder, Type type)
{
    const auto reverse = [=](uint64_t x) {
        uint64_t result = 0;
        for (unsigned bit = 0; bit < type.bits; bit++) {
            result = result << 1 | (x >> bit & 1);
        }
        return result;
    };
    return compute(decoder, reverse, type);
}

struct BitInstruction {
    std::string_view opcode;
    Action (*decode)(Decoder &decoder, Type type);
};

constexpr BitInstruction instructions[] = {
    {"and", [](Decoder &d, Type t) { return compute(d, std::bit_and<>(), t, t); }},
    {"or", [](Decoder &d, Type t) { return compute(d, std::bit_or<>(), t, t); }},
    {"xor", [](Decoder &d, Type t) { return compute(d, std::bit_xor<>(), t, t); }},
    {"not", [](Decoder &d, Type t) { return compute(d, std::bit_not<>(), t); }},
    {"cnot", [](Decoder &d, Type t) { return compute(d, std::logical_not<>(), t); }},
    {"lop3", [](Decoder &d, Type t) { return compute(d, look_up_bits, t, t, t, t); }},
    {"shl", [](Decoder &d, Type t) { return compute(d, shift_left, t, u32); }},
    {"shr",
     [](Decoder &d, Type t) {
         return compute(d, [=](uint64_t x, uint64_t by) { return shift_right(x, by, t); }, t, u32);
     }},
    {"shf", funnel_shift},
    {"prmt", [](Decoder &d, Type t) { return compute(d, permute_bytes, t, t, t); }},
    {"bfe", extract_field},
    {"bfi", [](Decoder &d, Type t) { return compute(d, insert_field, t, t, u32, u32); }},
    {"bfind", find_top_bit},
    {"brev", reverse_bits},
    {"popc",
     [](Decoder &d, Type t) {
         return compute(d, [](uint64_t x) { return __builtin_popcountll(x); }, t);
     }},
    {"clz",
     [](Decoder &d, Type t) {
         return compute(d, [=](uint64_t x) { return t.bits - bit_length(x); }, t);
     }},
};

} // namespace

Action decode_bits(Decoder &decoder)
{
    for (const BitInstruction &instruction : instructions) {
        if (decoder.is(instruction.opcode)) {
            return instruction.decode(decoder, decoder.type());
        }
    }
    return nullptr;
}

} // namespace sim::ptx
