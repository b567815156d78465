// Turns one statement into an Action. Each modifier and operand must be asked for by the code that
// gives it its meaning. One that is left over is refused, so none is ever ignored by accident.
#pragma once

#include <initializer_list>
#include <map>

#include "machine.h"

namespace sim::ptx
{

// Where everything that a kernel can reach has been put. PTX that recurses is refused, so each
// function has one fixed set of registers and local variables.
struct Layout {
    struct Frame {
        unsigned first_step, first_register, return_register;
    };

    const Source &source;
    Program &program;
    std::map<const Routine *, Frame> frames;
    std::map<const Variable *, uint64_t> addresses;
    std::map<uint64_t, const Row *> constants;

    // Null if the module only declares it.
    const Routine *find_function(std::string_view name) const;
};

struct Input {
    Slot slot;
    Type type;

    // Extended to 64 bits.
    uint64_t at(const Warp &warp, unsigned lane) const
    {
        return type.extend(warp.read(slot)[lane]);
    }
};

struct Condition {
    Slot slot;
    bool negated;

    bool at(const Warp &warp, unsigned lane) const
    {
        return (warp.read(slot)[lane] & 1) != static_cast<uint64_t>(negated);
    }
};

struct Address {
    Input base;
    uint64_t offset;

    uint64_t at(const Warp &warp, unsigned lane) const
    {
        return base.at(warp, lane) + offset;
    }
};

using Names = std::initializer_list<std::string_view>;

class Decoder
{
  public:
    Decoder(Layout &layout, const Routine &routine, const Statement &statement);
    // Throws Unsupported.
    Step decode();

    bool is(std::string_view opcode) const
    {
        return statement_.opcode == opcode;
    }
    bool has(std::string_view modifier) const;
    bool take(std::string_view modifier);
    // The one that was there, or "".
    std::string_view take_any(Names modifiers);
    // For those that cannot matter when one warp runs at a time, such as scopes and cache hints.
    void ignore(Names modifiers);
    Type type();
    // Without taking it. Null if the last modifier is no type.
    const Type *last_type() const;

    // Each of these takes the next operand.
    const Operand &operand();
    unsigned output();
    std::vector<unsigned> outputs();
    Input input(Type type);
    std::vector<Input> inputs(Type type);
    Condition condition();
    Address address();
    // Null after the last.
    const Operand *peek_operand() const;

    // The action may change where its lanes go next, or make them wait.
    void steers()
    {
        steers_ = true;
    }
    Slot constant(uint64_t value);
    [[noreturn]] void refuse(const std::string &reason) const;

    Layout &layout;
    const Routine &routine;

  private:
    Slot slot_of(const Operand &operand, const Type &type);
    unsigned register_of(const Operand &operand) const;

    const Statement &statement_;
    std::vector<std::string_view> modifiers_;
    size_t operands_taken_ = 0;
    bool steers_ = false;
};

// Each gives an empty Action if the opcode is not in its family.
Action decode_control(Decoder &decoder);
Action decode_call(Decoder &decoder);
Action decode_memory(Decoder &decoder);
Action decode_atomic(Decoder &decoder);
Action decode_move(Decoder &decoder);
Action decode_conversion(Decoder &decoder);
Action decode_comparison(Decoder &decoder);
Action decode_warp(Decoder &decoder);
Action decode_matrix(Decoder &decoder);
Action decode_real(Decoder &decoder);
Action decode_integer(Decoder &decoder);
Action decode_bits(Decoder &decoder);

inline Action no_effect()
{
    return [](Warp & /*warp*/, Lanes /*lanes*/) {};
}

// Takes the operands `d, a, b...`, which have these types. Each lane does d = function(a, b...).
template <class Function, class... Types>
Action compute(Decoder &decoder, Function function, Types... types)
{
    const unsigned output = decoder.output();
    const std::array<Input, sizeof...(Types)> inputs{decoder.input(types)...};
    return [=](Warp &warp, Lanes lanes) {
        std::apply(
            [&](auto... input) {
                Row &result = warp.registers[output];
                each_lane(lanes,
                          [&](unsigned lane) { result[lane] = function(input.at(warp, lane)...); });
            },
            inputs);
    };
}

// Wraps an action that needs the lanes of a member mask to run it together.
Action when_members_meet(Decoder &decoder, Input members, Action action);

// An integer .add, .and, .or, .xor, .min or .max, of two extended values.
using Reduction = std::function<uint64_t(uint64_t, uint64_t)>;
Reduction take_reduction(Decoder &decoder, Type type);

// The state space that is named; generic if none is.
Space take_space(Decoder &decoder);
// Memory order, scope and caching. Returns whether the access may be waiting for another thread.
bool take_memory_hints(Decoder &decoder);

} // namespace sim::ptx
