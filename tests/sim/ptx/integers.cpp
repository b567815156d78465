// Integer arithmetic. Operands arrive extended to 64 bits, and a result's extra bits are ignored.
#include "decoder.h"

namespace sim::ptx
{

namespace
{

using Wide = unsigned __int128;

// The half of a product that .lo, .hi or .wide chooses.
struct Product {
    Type type;
    bool is_high;

    uint64_t operator()(uint64_t a, uint64_t b) const
    {
        if (!is_high) {
            return a * b;
        }
        const auto widened = [&](uint64_t x) {
            return type.is_signed() ? static_cast<Wide>(static_cast<int64_t>(x)) : x;
        };
        return static_cast<uint64_t>(widened(a) * widened(b) >> type.bits);
    }
};

// add, sub and mad with .cc, and addc, subc and madc: `first(warp, lane)` plus or minus `second`.
template <class First>
Action with_carry(Decoder &decoder, unsigned output, First first, Input second)
{
    const bool subtracts = decoder.is("sub") || decoder.is("subc");
    const bool reads = decoder.is("addc") || decoder.is("subc") || decoder.is("madc");
    const unsigned flag = decoder.take("cc") ? carry_flag : discarded;
    const Type type = second.type;
    return [=](Warp &warp, Lanes lanes) {
        each_lane(lanes, [&](unsigned lane) {
            const Wide a = first(warp, lane) & type.mask();
            const Wide b = Wide{second.at(warp, lane) & type.mask()} +
                           (reads ? warp.registers[carry_flag][lane] : 0);
            const Wide result = subtracts ? a - b : a + b;
            warp.registers[output][lane] = static_cast<uint64_t>(result);
            warp.registers[flag][lane] = static_cast<uint64_t>(result >> type.bits) & 1;
        });
    };
}

Action sum(Decoder &decoder)
{
    const Type type = decoder.type();
    if (!decoder.has("cc") && decoder.is("add")) {
        return compute(decoder, std::plus<>(), type, type);
    }
    if (!decoder.has("cc") && decoder.is("sub")) {
        return compute(decoder, std::minus<>(), type, type);
    }
    const unsigned output = decoder.output();
    const Input a = decoder.input(type);
    const auto first = [=](const Warp &warp, unsigned lane) { return a.at(warp, lane); };
    return with_carry(decoder, output, first, decoder.input(type));
}

Action multiply(Decoder &decoder)
{
    const std::string_view half = decoder.take_any({"lo", "hi", "wide"});
    if (half.empty()) {
        decoder.refuse("expected .lo, .hi or .wide");
    }
    const Type type = decoder.type();
    const Product product{type, half == "hi"};
    if (decoder.is("mul")) {
        return compute(decoder, product, type, type);
    }
    if (decoder.is("mad") && !decoder.has("cc")) {
        const auto add = [=](uint64_t a, uint64_t b, uint64_t c) { return product(a, b) + c; };
        return compute(decoder, add, type, type, u64);
    }
    const unsigned output = decoder.output();
    const Input a = decoder.input(type);
    const Input b = decoder.input(type);
    const auto first = [=](const Warp &warp, unsigned lane) {
        return product(a.at(warp, lane), b.at(warp, lane));
    };
    return with_carry(decoder, output, first, decoder.input(type));
}

// Dividing by zero does not trap on a GPU. The manual leaves the result open.
Action divide(Decoder &decoder)
{
    const Type type = decoder.type();
    const bool wants_quotient = decoder.is("div");
    const auto divide = [=](uint64_t a, uint64_t b) {
        if (b == 0) {
            return undefined_value;
        }
        // By magnitudes, since the host traps on the lowest integer over -1.
        const auto signed_as = [](bool negative, uint64_t x) { return negative ? 0 - x : x; };
        const bool a_negative = type.less(a, 0);
        const bool b_negative = type.less(b, 0);
        a = signed_as(a_negative, a);
        b = signed_as(b_negative, b);
        return wants_quotient ? signed_as(a_negative != b_negative, a / b)
                              : signed_as(a_negative, a % b);
    };
    return compute(decoder, divide, type, type);
}

} // namespace

Action decode_integer(Decoder &decoder)
{
    if (decoder.is("add") || decoder.is("sub") || decoder.is("addc") || decoder.is("subc")) {
        return sum(decoder);
    }
    if (decoder.is("mul") || decoder.is("mad") || decoder.is("madc")) {
        return multiply(decoder);
    }
    if (decoder.is("div") || decoder.is("rem")) {
        return divide(decoder);
    }
    if (decoder.is("min") || decoder.is("max")) {
        const Type type = decoder.type();
        const bool is_min = decoder.is("min");
        const auto choose = [=](uint64_t a, uint64_t b) {
            return type.less(a, b) == is_min ? a : b;
        };
        return compute(decoder, choose, type, type);
    }
    if (decoder.is("abs") || decoder.is("neg")) {
        const Type type = decoder.type();
        const bool always = decoder.is("neg");
        const auto negate = [=](uint64_t x) { return always || type.less(x, 0) ? 0 - x : x; };
        return compute(decoder, negate, type);
    }
    return nullptr;
}

} // namespace sim::ptx
