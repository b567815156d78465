// Arithmetic on reals. Each result is computed in double precision and then rounded, which for
// + - * / and sqrt gives the bits of rounding once. An .approx result is better than a GPU's.
#include "reals.h"

#include <cfenv>
#include <cmath>

namespace sim::ptx
{

namespace
{

template <size_t Count, class Function>
Action on_reals(Decoder &decoder, Function function)
{
    decoder.ignore({"approx", "full"});
    const int direction = take_rounding(decoder);
    const RealFormat format{decoder.type(), decoder.take("ftz"), decoder.take("sat"),
                            decoder.take("relu")};
    const Type type = format.type;
    const auto each_packed = [=](auto... bits) {
        const uint64_t first = format.write(function(format.read(bits)...));
        return type.packed == 1 ? first
                                : first | format.write(function(format.read(bits >> 16)...)) << 16;
    };
    if constexpr (Count == 1) {
        return with_rounding(direction, compute(decoder, each_packed, type));
    } else if constexpr (Count == 2) {
        return with_rounding(direction, compute(decoder, each_packed, type, type));
    } else {
        return with_rounding(direction, compute(decoder, each_packed, type, type, type));
    }
}

// Rounds an inexact result to an odd last digit. Rounding that again, to a shorter type, gives
// what rounding the exact result would have.
double fused_for_shorter_type(double a, double b, double c)
{
    const double product = a * b; // exact
    const double sum = product + c;
    if (!std::isfinite(sum) || reinterpret<uint64_t>(sum) % 2 != 0 ||
        std::fegetround() != FE_TONEAREST) {
        return sum;
    }
    const double part = sum - product;
    const double error = (product - (sum - part)) + (c - part);
    return error == 0 ? sum : std::nextafter(sum, error * INFINITY);
}

// -0 is below +0. A NaN is passed over, unless the instruction has .NaN.
Action extreme(Decoder &decoder)
{
    const bool is_min = decoder.is("min");
    const bool keeps_nan = decoder.take("NaN");
    return on_reals<2>(decoder, [=](double a, double b) {
        if (std::isnan(a) || std::isnan(b)) {
            return std::isnan(a) == keeps_nan ? a : b;
        }
        return (a == b ? std::signbit(a) : a < b) == is_min ? a : b;
    });
}

struct Unary {
    std::string_view opcode;
    double (*function)(double);
};

constexpr Unary unaries[] = {
    {"abs", [](double x) { return std::fabs(x); }},
    {"neg", [](double x) { return -x; }},
    {"rcp", [](double x) { return 1 / x; }},
    {"sqrt", [](double x) { return std::sqrt(x); }},
    {"rsqrt", [](double x) { return 1 / std::sqrt(x); }},
    {"sin", [](double x) { return std::sin(x); }},
    {"cos", [](double x) { return std::cos(x); }},
    {"lg2", [](double x) { return std::log2(x); }},
    {"ex2", [](double x) { return std::exp2(x); }},
    {"tanh", [](double x) { return std::tanh(x); }},
};

} // namespace

int take_rounding(Decoder &decoder, const std::string &suffix)
{
    constexpr std::pair<const char *, int> directions[] = {
        {"rn", FE_TONEAREST}, {"rz", FE_TOWARDZERO}, {"rm", FE_DOWNWARD}, {"rp", FE_UPWARD}};
    for (const auto &[name, direction] : directions) {
        if (decoder.take(name + suffix)) {
            return direction;
        }
    }
    return -1;
}

Action with_rounding(int direction, Action action)
{
    if (direction == -1 || direction == FE_TONEAREST) {
        return action;
    }
    return [direction, action = std::move(action)](Warp &warp, Lanes lanes) {
        const int before = std::fegetround();
        std::fesetround(direction);
        action(warp, lanes);
        std::fesetround(before);
    };
}

Action decode_real(Decoder &decoder)
{
    const Type *type = decoder.last_type();
    if (type == nullptr || !type->is_real()) {
        return nullptr;
    }
    for (const Unary &unary : unaries) {
        if (decoder.is(unary.opcode)) {
            return on_reals<1>(decoder, unary.function);
        }
    }
    if (decoder.is("add")) {
        return on_reals<2>(decoder, std::plus<>());
    }
    if (decoder.is("sub")) {
        return on_reals<2>(decoder, std::minus<>());
    }
    if (decoder.is("mul")) {
        return on_reals<2>(decoder, std::multiplies<>());
    }
    if (decoder.is("div")) {
        return on_reals<2>(decoder, std::divides<>());
    }
    if (decoder.is("fma") || decoder.is("mad")) {
        const auto fused = [](double a, double b, double c) { return std::fma(a, b, c); };
        return on_reals<3>(decoder, type->bits == 64 ? +fused : fused_for_shorter_type);
    }
    if (decoder.is("min") || decoder.is("max")) {
        return extreme(decoder);
    }
    if (decoder.is("copysign")) {
        return on_reals<2>(decoder, [](double sign, double x) { return std::copysign(x, sign); });
    }
    decoder.refuse("the instruction is not simulated");
}

} // namespace sim::ptx
