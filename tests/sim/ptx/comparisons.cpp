// setp, set and testp.
#include <cmath>

#include "reals.h"

namespace sim::ptx
{

namespace
{

// Two values stand in exactly one relation. A comparison is the set of those that make it true.
enum Relation : unsigned { below = 1, equal = 2, above = 4, unordered = 8 };

struct NamedComparison {
    std::string_view name;
    unsigned relations;
};

constexpr NamedComparison comparisons[] = {
    {"eq", equal},
    {"ne", below | above},
    {"lt", below},
    {"le", below | equal},
    {"gt", above},
    {"ge", above | equal},
    {"lo", below},
    {"ls", below | equal},
    {"hi", above},
    {"hs", above | equal},
    {"equ", unordered | equal},
    {"neu", unordered | below | above},
    {"ltu", unordered | below},
    {"leu", unordered | below | equal},
    {"gtu", unordered | above},
    {"geu", unordered | above | equal},
    {"num", below | equal | above},
    {"nan", unordered},
};

// The part that setp and set share: `a CMP b`, then joined to an optional third operand.
class Comparison
{
  public:
    Comparison(Decoder &decoder, Type type)
        : format_{type, decoder.take("ftz")}, a_(decoder.input(type)), b_(decoder.input(type)),
          other_{decoder.constant(1), false}, join_(decoder.take_any({"and", "or", "xor"}))
    {
        for (const NamedComparison &comparison : comparisons) {
            if (relations_ == 0 && decoder.take(comparison.name)) {
                relations_ = comparison.relations;
            }
        }
        if (relations_ == 0) {
            decoder.refuse("the comparison is not simulated");
        }
        if (!join_.empty()) {
            other_ = decoder.condition();
        }
    }

    // `half` chooses one of two packed values.
    bool holds(const Warp &warp, unsigned lane, unsigned half = 0) const
    {
        const uint64_t a = a_.at(warp, lane) >> (16 * half);
        const uint64_t b = b_.at(warp, lane) >> (16 * half);
        return (relations_ & relate(a, b)) != 0;
    }

    bool joined(bool result, const Warp &warp, unsigned lane) const
    {
        if (join_.empty()) {
            return result;
        }
        const bool other = other_.at(warp, lane);
        if (join_ == "xor") {
            return result != other;
        }
        return join_ == "or" ? result || other : result && other;
    }

  private:
    Relation relate(uint64_t a, uint64_t b) const
    {
        if (!format_.type.is_real()) {
            return a == b ? equal : format_.type.less(a, b) ? below : above;
        }
        const double x = format_.read(a);
        const double y = format_.read(b);
        return x == y ? equal : x < y ? below : x > y ? above : unordered;
    }

    RealFormat format_;
    Input a_, b_;
    Condition other_;
    std::string_view join_;
    unsigned relations_ = 0;
};

// In `p|q`, q is the opposite of p, or for packed values the upper pair's result.
Action set_predicates(Decoder &decoder)
{
    const Type type = decoder.type();
    const std::vector<unsigned> outputs = decoder.outputs();
    const Comparison comparison(decoder, type);
    return [=](Warp &warp, Lanes lanes) {
        each_lane(lanes, [&](unsigned lane) {
            const bool holds = comparison.holds(warp, lane);
            const bool first = comparison.joined(holds, warp, lane);
            if (outputs.size() > 1) {
                const bool second = type.packed == 1 ? !holds : comparison.holds(warp, lane, 1);
                warp.registers[outputs[1]][lane] = comparison.joined(second, warp, lane) ? 1 : 0;
            }
            warp.registers[outputs[0]][lane] = first ? 1 : 0;
        });
    };
}

Action set_value(Decoder &decoder)
{
    const Type to = decoder.type();
    const Type from = decoder.type();
    const unsigned output = decoder.output();
    const Comparison comparison(decoder, from);
    const uint64_t truth = to.is_real() ? narrow(1, to) : to.mask() >> (16 * (from.packed - 1));
    return [=](Warp &warp, Lanes lanes) {
        each_lane(lanes, [&](unsigned lane) {
            uint64_t result = 0;
            for (unsigned half = 0; half < from.packed; half++) {
                const bool holds =
                    comparison.joined(comparison.holds(warp, lane, half), warp, lane);
                result |= (holds ? truth : 0) << (16 * half);
            }
            warp.registers[output][lane] = result;
        });
    };
}

Action test_class(Decoder &decoder)
{
    const std::string_view name = decoder.take_any({"finite", "infinite", "number", "notanumber"});
    const Type type = decoder.type();
    const auto test = [=](uint64_t bits) {
        const double x = widen(bits, type);
        if (name == "finite" || name == "infinite") {
            return name == "finite" ? std::isfinite(x) : std::isinf(x);
        }
        return std::isnan(x) == (name == "notanumber");
    };
    return compute(decoder, test, type);
}

} // namespace

Action decode_comparison(Decoder &decoder)
{
    if (decoder.is("setp")) {
        return set_predicates(decoder);
    }
    if (decoder.is("set")) {
        return set_value(decoder);
    }
    if (decoder.is("testp")) {
        return test_class(decoder);
    }
    return nullptr;
}

} // namespace sim::ptx
