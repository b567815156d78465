// atom and red. Lanes take turns, so a plain read and write is already atomic.
#include "decoder.h"

namespace sim::ptx
{

namespace
{

Reduction add_reals(Decoder &decoder, Type type, Space space)
{
    decoder.ignore({"noftz"});
    // Only single precision in global memory loses its subnormals.
    const bool flushes = type.bits == 32 && space != Space::shared;
    return [=](uint64_t old, uint64_t value) {
        const auto flushed = [&](uint64_t bits) {
            return flushes ? flush_subnormal(bits, type) : bits;
        };
        uint64_t sums = 0;
        const unsigned end = std::min<unsigned>(type.bits * type.packed, 64);
        for (unsigned shift = 0; shift < end; shift += type.bits) {
            const double sum =
                widen(flushed(old >> shift), type) + widen(flushed(value >> shift), type);
            sums |= flushed(narrow(sum, type)) << shift;
        }
        return sums;
    };
}

Reduction take_update(Decoder &decoder, Type type, Space space)
{
    if (type.is_real() && decoder.take("add")) {
        return add_reals(decoder, type, space);
    }
    if (decoder.take("exch")) {
        return [](uint64_t /*old*/, uint64_t value) { return value; };
    }
    if (decoder.take("inc")) {
        return [](uint64_t old, uint64_t limit) { return old >= limit ? 0 : old + 1; };
    }
    if (decoder.take("dec")) {
        return
            [](uint64_t old, uint64_t limit) { return old == 0 || old > limit ? limit : old - 1; };
    }
    return take_reduction(decoder, type);
}

} // namespace

Reduction take_reduction(Decoder &decoder, Type type)
{
    const std::string_view name = decoder.take_any({"add", "and", "or", "xor", "min", "max"});
    if (name.empty() || type.is_real()) {
        decoder.refuse("the operation is not simulated");
    }
    if (name == "min" || name == "max") {
        const bool is_min = name == "min";
        return [=](uint64_t a, uint64_t b) { return type.less(a, b) == is_min ? a : b; };
    }
    if (name == "add") {
        return std::plus<>();
    }
    if (name == "and") {
        return std::bit_and<>();
    }
    return name == "or" ? Reduction(std::bit_or<>()) : std::bit_xor<>();
}

Action decode_atomic(Decoder &decoder)
{
    if (!decoder.is("atom") && !decoder.is("red")) {
        return nullptr;
    }
    const Space space = take_space(decoder);
    take_memory_hints(decoder);
    const Type type = decoder.type();
    const bool compares = decoder.take("cas");
    const Reduction update = compares ? nullptr : take_update(decoder, type, space);
    const unsigned output = decoder.is("atom") ? decoder.output() : discarded;
    const Address address = decoder.address();
    const Input first = decoder.input(type);
    const Input second = compares ? decoder.input(type) : first;
    return [=](Warp &warp, Lanes lanes) {
        warp.polls++;
        each_lane(lanes, [&](unsigned lane) {
            const auto place = [&](bool is_store) {
                return locate(warp, lane, space, address.at(warp, lane), type.bytes(), is_store);
            };
            const uint64_t old = first.type.extend(read_bytes(place(false), type.bytes()));
            const uint64_t value = first.at(warp, lane);
            const uint64_t swapped = old == value ? second.at(warp, lane) : old;
            write_bytes(place(true), compares ? swapped : update(old, value), type.bytes());
            warp.registers[output][lane] = old;
        });
    };
}

} // namespace sim::ptx
