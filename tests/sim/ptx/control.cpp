// Branches, exits, block barriers and fences.
#include "decoder.h"

namespace sim::ptx
{

namespace
{

Action branch(Decoder &decoder)
{
    decoder.ignore({"uni"});
    const Operand &label = decoder.operand();
    if (label.kind != Operand::Kind::label) {
        decoder.refuse("expected a label");
    }
    const auto target =
        static_cast<unsigned>(decoder.layout.frames.at(&decoder.routine).first_step + label.value);
    return [=](Warp &warp, Lanes lanes) {
        each_lane(lanes, [&](unsigned lane) { warp.next_step[lane] = target; });
    };
}

Action leave(Decoder &decoder)
{
    decoder.ignore({"uni"});
    if (decoder.is("exit") || decoder.routine.is_kernel) {
        return [](Warp &warp, Lanes lanes) {
            warp.living &= ~lanes;
            warp.parked = 0; // nobody waits for a thread that has exited
        };
    }
    const unsigned caller = decoder.layout.frames.at(&decoder.routine).return_register;
    return [=](Warp &warp, Lanes lanes) {
        each_lane(lanes,
                  [&](unsigned lane) { warp.next_step[lane] = warp.registers[caller][lane]; });
        warp.returning |= lanes;
    };
}

// A lane runs this twice: once to arrive, and once more after the whole block has.
Action block_barrier(Decoder &decoder)
{
    decoder.ignore({"cta", "aligned"});
    const bool reduces = decoder.take("red");
    const std::string_view kind =
        reduces ? decoder.take_any({"popc", "and", "or"}) : decoder.take_any({"sync"});
    if (kind.empty()) {
        decoder.refuse("only barriers that wait for the whole block are simulated");
    }
    decoder.ignore({"pred", "u32"});
    const unsigned output = reduces ? decoder.output() : discarded;
    const Input number = decoder.input(u32);
    const Condition vote = reduces ? decoder.condition() : Condition{decoder.constant(0), false};
    return [=](Warp &warp, Lanes lanes) {
        Block::Barrier &open = warp.block->open;
        const Block::Barrier &closed = warp.block->closed;
        const Lanes arriving = lanes & ~warp.released;
        each_lane(arriving, [&](unsigned lane) {
            if (open.arrived++ != 0 && open.number != number.at(warp, lane)) {
                throw Fault(launch_failed);
            }
            open.number = number.at(warp, lane);
            open.votes += vote.at(warp, lane) ? 1 : 0;
        });
        repeat_step(warp, arriving);
        warp.at_barrier |= arriving;
        const bool holds = kind == "and" ? closed.votes == closed.arrived : closed.votes != 0;
        const uint64_t result = kind == "popc" ? closed.votes : static_cast<unsigned>(holds);
        each_lane(lanes & warp.released,
                  [&](unsigned lane) { warp.registers[output][lane] = result; });
        warp.released &= ~lanes;
    };
}

Action barrier(Decoder &decoder)
{
    if (!decoder.take("warp")) {
        return block_barrier(decoder);
    }
    decoder.ignore({"sync"});
    return when_members_meet(decoder, decoder.input(u32), no_effect());
}

} // namespace

Action decode_control(Decoder &decoder)
{
    if (decoder.is("membar") || decoder.is("fence")) {
        decoder.ignore({"cta", "gl", "gpu", "sys", "sc", "acq_rel", "acquire", "release"});
        return no_effect();
    }
    if (decoder.is("griddepcontrol")) { // one grid runs at a time
        decoder.ignore({"wait", "launch_dependents"});
        return no_effect();
    }
    if (decoder.is("nanosleep")) {
        decoder.input(decoder.type());
        return [](Warp &warp, Lanes /*lanes*/) { warp.polls++; };
    }
    if (decoder.is("trap")) {
        return [](Warp & /*warp*/, Lanes /*lanes*/) { throw Fault(launch_failed); };
    }
    Action action;
    if (decoder.is("bra")) {
        action = branch(decoder);
    } else if (decoder.is("ret") || decoder.is("exit")) {
        action = leave(decoder);
    } else if (decoder.is("bar") || decoder.is("barrier")) {
        action = barrier(decoder);
    }
    if (action) {
        decoder.steers();
    }
    return action;
}

} // namespace sim::ptx
