// Instructions that the lanes of a warp run together: shuffles, votes and reductions.
#include "decoder.h"

namespace sim::ptx
{

namespace
{

// The lane to read from, or none if it is outside the segment that `bounds` describes.
std::optional<unsigned> shuffle_source(char mode, unsigned lane, uint64_t amount, uint64_t bounds)
{
    const auto by = static_cast<int>(amount % warp_lanes);
    const auto segment = static_cast<int>((bounds >> 8) % warp_lanes);
    const auto own = static_cast<int>(lane);
    const int limit = (own & segment) | (static_cast<int>(bounds % warp_lanes) & ~segment);
    if (mode == 'u') {
        return own - by >= limit ? std::optional(own - by) : std::nullopt;
    }
    const int indexed = (own & segment) | (by & ~segment);
    const int source = mode == 'd' ? own + by : mode == 'b' ? own ^ by : indexed;
    return source <= limit ? std::optional(source) : std::nullopt;
}

Action shuffle(Decoder &decoder)
{
    const std::string_view mode = decoder.take_any({"up", "down", "bfly", "idx"});
    if (mode.empty()) {
        decoder.refuse("expected a mode");
    }
    const std::vector<unsigned> outputs = decoder.outputs();
    const Input value = decoder.input(decoder.type());
    const Input amount = decoder.input(u32);
    const Input bounds = decoder.input(u32);
    return when_members_meet(decoder, decoder.input(u32), [=](Warp &warp, Lanes lanes) {
        const Row offered = warp.read(value.slot);
        each_lane(lanes, [&](unsigned lane) {
            const std::optional<unsigned> source =
                shuffle_source(mode[0], lane, amount.at(warp, lane), bounds.at(warp, lane));
            const unsigned from = source.value_or(lane);
            warp.registers[outputs[0]][lane] =
                (lanes >> from & 1) != 0 ? offered[from] : undefined_value;
            warp.registers[outputs.size() > 1 ? outputs[1] : discarded][lane] = source ? 1 : 0;
        });
    });
}

// Gives each lane `result(warp, its members that are present)`. Takes the member mask operand.
template <class Result>
Action over_members(Decoder &decoder, unsigned output, Result result)
{
    const Input members = decoder.input(u32);
    return when_members_meet(decoder, members, [=](Warp &warp, Lanes lanes) {
        Row results = warp.registers[output];
        each_lane(lanes, [&](unsigned lane) {
            results[lane] = result(warp, lanes & static_cast<Lanes>(members.at(warp, lane)));
        });
        warp.registers[output] = results;
    });
}

Action vote(Decoder &decoder)
{
    const std::string_view mode = decoder.take_any({"all", "any", "uni", "ballot"});
    decoder.type();
    const unsigned output = decoder.output();
    const Condition condition = decoder.condition();
    return over_members(decoder, output, [=](const Warp &warp, Lanes members) -> uint64_t {
        Lanes ayes = 0;
        each_lane(members, [&](unsigned lane) { ayes |= Lanes{condition.at(warp, lane)} << lane; });
        if (mode == "ballot") {
            return ayes;
        }
        const bool holds =
            mode == "any" ? ayes != 0 : ayes == members || (mode == "uni" && ayes == 0);
        return holds ? 1 : 0;
    });
}

Action reduce(Decoder &decoder)
{
    const Type type = decoder.type();
    const Reduction combine = take_reduction(decoder, type);
    const unsigned output = decoder.output();
    const Input value = decoder.input(type);
    return over_members(decoder, output, [=](const Warp &warp, Lanes members) {
        uint64_t total = value.at(warp, __builtin_ctz(members));
        each_lane(members & (members - 1),
                  [&](unsigned lane) { total = combine(total, value.at(warp, lane)); });
        return total;
    });
}

} // namespace

Action when_members_meet(Decoder &decoder, Input members, Action action)
{
    decoder.steers();
    return [members, action = std::move(action)](Warp &warp, Lanes lanes) {
        Lanes needed = 0;
        each_lane(lanes, [&](unsigned lane) {
            const auto mask = static_cast<Lanes>(members.at(warp, lane));
            if ((mask >> lane & 1) == 0) {
                throw Fault(launch_failed);
            }
            needed |= mask;
        });
        if ((needed & warp.living & ~lanes) == 0) {
            action(warp, lanes);
        } else {
            warp.parked |= lanes;
            repeat_step(warp, lanes);
        }
    };
}

Action decode_warp(Decoder &decoder)
{
    if (decoder.is("shfl") && decoder.take("sync")) {
        return shuffle(decoder);
    }
    if (decoder.is("vote") && decoder.take("sync")) {
        return vote(decoder);
    }
    if (decoder.is("redux") && decoder.take("sync")) {
        return reduce(decoder);
    }
    if (decoder.is("activemask") && decoder.take("b32")) {
        return [output = decoder.output()](Warp &warp, Lanes lanes) {
            each_lane(lanes, [&](unsigned lane) { warp.registers[output][lane] = lanes; });
        };
    }
    return nullptr;
}

} // namespace sim::ptx
