// mov and selp.
#include "decoder.h"

namespace sim::ptx
{

namespace
{

Type piece_of(const Type &whole, size_t pieces)
{
    return {Type::Kind::untyped, static_cast<unsigned>(whole.bits / pieces)};
}

Action unpack(Decoder &decoder, Type type)
{
    const std::vector<unsigned> outputs = decoder.outputs();
    const Input whole = decoder.input(type);
    const unsigned bits = piece_of(type, outputs.size()).bits;
    return [=](Warp &warp, Lanes lanes) {
        each_lane(lanes, [&](unsigned lane) {
            const uint64_t value = whole.at(warp, lane);
            for (size_t index = 0; index < outputs.size(); index++) {
                warp.registers[outputs[index]][lane] = value >> (index * bits);
            }
        });
    };
}

Action pack(Decoder &decoder, unsigned output, Type piece)
{
    const std::vector<Input> pieces = decoder.inputs(piece);
    return [=](Warp &warp, Lanes lanes) {
        each_lane(lanes, [&](unsigned lane) {
            uint64_t value = 0;
            for (size_t index = 0; index < pieces.size(); index++) {
                value |= pieces[index].at(warp, lane) << (index * piece.bits);
            }
            warp.registers[output][lane] = value;
        });
    };
}

Action read_clock(unsigned output)
{
    return [=](Warp &warp, Lanes lanes) {
        const auto now = static_cast<uint64_t>(clock_cycles());
        each_lane(lanes, [&](unsigned lane) { warp.registers[output][lane] = now; });
    };
}

Action move(Decoder &decoder)
{
    const Type type = decoder.type();
    const Operand *target = decoder.peek_operand();
    if (target != nullptr && !target->items.empty()) {
        return unpack(decoder, type);
    }
    const unsigned output = decoder.output();
    const Operand *source = decoder.peek_operand();
    if (source != nullptr && !source->items.empty()) {
        return pack(decoder, output, piece_of(type, source->items.size()));
    }
    const std::string_view name = source != nullptr ? source->name : "";
    if (name == "%clock" || name == "%clock64" || name == "%globaltimer") {
        decoder.operand();
        return read_clock(output);
    }
    const Input value = decoder.input(type);
    return [=](Warp &warp, Lanes lanes) {
        each_lane(lanes,
                  [&](unsigned lane) { warp.registers[output][lane] = value.at(warp, lane); });
    };
}

} // namespace

Action decode_move(Decoder &decoder)
{
    if (decoder.is("selp")) {
        const Type type = decoder.type();
        const auto select = [](uint64_t a, uint64_t b, uint64_t first) {
            return first != 0 ? a : b;
        };
        return compute(decoder, select, type, type, predicate);
    }
    if (decoder.is("mov")) {
        return move(decoder);
    }
    return nullptr;
}

} // namespace sim::ptx
