// Loads, stores, asynchronous copies and address conversion.
#include "decoder.h"

namespace sim::ptx
{

namespace
{

size_t take_vector_length(Decoder &decoder)
{
    const std::string_view vector = decoder.take_any({"v2", "v4", "v8"});
    return vector.empty() ? 1 : vector[1] - '0';
}

void take_cache_policy(Decoder &decoder)
{
    if (decoder.take("L2::cache_hint")) {
        decoder.input(u64);
    }
}

Action load(Decoder &decoder)
{
    const Space space = take_space(decoder);
    const unsigned polls = take_memory_hints(decoder) ? 1 : 0;
    const Type type = decoder.type();
    const size_t size = type.bytes();
    const std::vector<unsigned> outputs = decoder.outputs();
    const Address address = decoder.address();
    take_cache_policy(decoder);
    if (outputs.size() != take_vector_length(decoder)) {
        decoder.refuse("the vector has another length");
    }
    return [=](Warp &warp, Lanes lanes) {
        warp.polls += polls;
        each_lane(lanes, [&](unsigned lane) {
            const char *from =
                locate(warp, lane, space, address.at(warp, lane), size * outputs.size(), false);
            for (const unsigned output : outputs) {
                const uint64_t value = read_bytes(from, size);
                warp.registers[output][lane] = type.is_signed() ? type.extend(value) : value;
                from += size;
            }
        });
    };
}

Action store(Decoder &decoder)
{
    const Space space = take_space(decoder);
    take_memory_hints(decoder);
    const Type type = decoder.type();
    const size_t size = type.bytes();
    const Address address = decoder.address();
    const std::vector<Input> values = decoder.inputs(type);
    take_cache_policy(decoder);
    if (values.size() != take_vector_length(decoder)) {
        decoder.refuse("the vector has another length");
    }
    return [=](Warp &warp, Lanes lanes) {
        each_lane(lanes, [&](unsigned lane) {
            char *to =
                locate(warp, lane, space, address.at(warp, lane), size * values.size(), true);
            for (const Input &value : values) {
                write_bytes(to, value.at(warp, lane), size);
                to += size;
            }
        });
    };
}

// The copy is done at once, so the waits have nothing to wait for.
Action copy_to_shared(Decoder &decoder)
{
    if (decoder.take("wait_group")) {
        decoder.input(u32);
        return no_effect();
    }
    if (!decoder.take_any({"commit_group", "wait_all"}).empty()) {
        return no_effect();
    }
    decoder.ignore({"shared", "shared::cta", "global"});
    take_memory_hints(decoder);
    const Address to = decoder.address();
    const Address from = decoder.address();
    const Input size = decoder.input(u32);
    const Operand *next = decoder.peek_operand();
    if (next != nullptr && next->bits == 1) {
        decoder.refuse("ignore-src is not simulated");
    }
    const Input wanted = next != nullptr && next->bits != 64 ? decoder.input(u32) : size;
    take_cache_policy(decoder);
    return [=](Warp &warp, Lanes lanes) {
        each_lane(lanes, [&](unsigned lane) {
            const size_t bytes = size.at(warp, lane);
            char *target = locate(warp, lane, Space::shared, to.at(warp, lane), bytes, true);
            const uint64_t source = from.at(warp, lane);
            if (wanted.at(warp, lane) != 0 && source % bytes != 0) {
                throw Fault(misaligned_address);
            }
            for (size_t at = 0; at < bytes; at++) {
                target[at] = at < wanted.at(warp, lane)
                                 ? *locate(warp, lane, Space::global, source + at, 1, false)
                                 : '\0';
            }
        });
    };
}

// A global address is its own generic form.
Action convert_address(Decoder &decoder)
{
    const Space space = take_space(decoder);
    const uint64_t window = space == Space::shared  ? shared_window
                            : space == Space::local ? local_window
                                                    : 0;
    const uint64_t shift = decoder.take("to") ? 0 - window : window;
    return compute(decoder, [=](uint64_t address) { return address + shift; }, decoder.type());
}

} // namespace

Space take_space(Decoder &decoder)
{
    if (!decoder.take_any({"global", "const"}).empty()) {
        return Space::global;
    }
    if (!decoder.take_any({"shared", "shared::cta"}).empty()) {
        return Space::shared;
    }
    const bool is_local =
        !decoder.take_any({"local", "param", "param::entry", "param::func"}).empty();
    return is_local ? Space::local : Space::generic;
}

bool take_memory_hints(Decoder &decoder)
{
    decoder.ignore({"weak",
                    "release",
                    "acq_rel",
                    "cta",
                    "gpu",
                    "sys",
                    "nc",
                    "ca",
                    "cg",
                    "cs",
                    "lu",
                    "wb",
                    "wt",
                    "L1::evict_normal",
                    "L1::evict_unchanged",
                    "L1::evict_first",
                    "L1::evict_last",
                    "L1::no_allocate",
                    "L2::64B",
                    "L2::128B",
                    "L2::256B"});
    return !decoder.take_any({"volatile", "relaxed", "acquire", "cv"}).empty();
}

Action decode_memory(Decoder &decoder)
{
    if (decoder.is("ld") || decoder.is("ldu")) {
        return load(decoder);
    }
    if (decoder.is("st")) {
        return store(decoder);
    }
    if (decoder.is("cp") && decoder.take("async")) {
        return copy_to_shared(decoder);
    }
    if (decoder.is("createpolicy")) { // the policy is opaque, and there is no cache
        decoder.ignore({"fractional", "L2::evict_first", "L2::evict_last", "L2::evict_normal",
                        "L2::evict_unchanged", "b64"});
        while (decoder.peek_operand() != nullptr) {
            decoder.operand();
        }
        return no_effect();
    }
    if (decoder.is("cvta")) {
        return convert_address(decoder);
    }
    return nullptr;
}

} // namespace sim::ptx
