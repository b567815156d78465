#include "decoder.h"

#include <algorithm>
#include <utility>

namespace sim::ptx
{

namespace
{

struct NamedSpecial {
    std::string_view name;
    Special number;
};

constexpr NamedSpecial specials[] = {
    {"%tid.x", thread_x},
    {"%tid.y", thread_y},
    {"%tid.z", thread_z},
    {"%ntid.x", block_size_x},
    {"%ntid.y", block_size_y},
    {"%ntid.z", block_size_z},
    {"%ctaid.x", block_x},
    {"%ctaid.y", block_y},
    {"%ctaid.z", block_z},
    {"%nctaid.x", grid_size_x},
    {"%nctaid.y", grid_size_y},
    {"%nctaid.z", grid_size_z},
    {"%laneid", lane_number},
    {"%warpid", warp_number},
    {"%dynamic_smem_size", dynamic_shared_size},
};

// Those that share opcodes, such as add, are told apart by type: the reals come first.
constexpr Action (*families[])(Decoder &) = {
    decode_control,    decode_call, decode_memory, decode_atomic, decode_move,    decode_conversion,
    decode_comparison, decode_warp, decode_matrix, decode_real,   decode_integer, decode_bits,
};

// A scalar may be written as a vector of one.
const Operand &unwrapped(const Operand &operand)
{
    const bool is_wrapped = operand.kind == Operand::Kind::list && operand.items.size() == 1;
    return *(is_wrapped ? operand.items.data() : &operand);
}

// Packed values are read together, and taken apart by the instruction.
Type whole_register(const Type &type)
{
    return type.packed == 1 ? type : u32;
}

std::vector<Operand> items_of(const Operand &operand)
{
    return operand.kind == Operand::Kind::list ? operand.items : std::vector{operand};
}

} // namespace

Decoder::Decoder(Layout &layout, const Routine &routine, const Statement &statement)
    : layout(layout), routine(routine), statement_(statement), modifiers_(statement.modifiers)
{
}

Step Decoder::decode()
{
    Step step{};
    for (const auto family : families) {
        step.action = step.action ? step.action : family(*this);
    }
    if (!step.action) {
        refuse("the instruction is not simulated");
    }
    if (!modifiers_.empty()) {
        refuse("." + std::string(modifiers_[0]) + " is not simulated here");
    }
    if (peek_operand() != nullptr) {
        refuse("its last operand is not simulated");
    }
    step.steers = steers_;
    step.is_guarded = statement_.guard.kind != Operand::Kind::list;
    if (step.is_guarded) {
        step.guard = slot_of(statement_.guard, predicate);
        step.guard_is_negated = statement_.guard.negated;
    }
    return step;
}

bool Decoder::has(std::string_view modifier) const
{
    return std::find(modifiers_.begin(), modifiers_.end(), modifier) != modifiers_.end();
}

bool Decoder::take(std::string_view modifier)
{
    const auto found = std::find(modifiers_.begin(), modifiers_.end(), modifier);
    if (found == modifiers_.end()) {
        return false;
    }
    modifiers_.erase(found);
    return true;
}

std::string_view Decoder::take_any(Names modifiers)
{
    for (const std::string_view modifier : modifiers) {
        if (take(modifier)) {
            return modifier;
        }
    }
    return "";
}

void Decoder::ignore(Names modifiers)
{
    for (const std::string_view modifier : modifiers) {
        take(modifier);
    }
}

Type Decoder::type()
{
    for (const std::string_view modifier : modifiers_) {
        if (const Type *type = find_type(modifier)) {
            take(modifier);
            return *type;
        }
    }
    refuse("its type is not simulated");
}

const Type *Decoder::last_type() const
{
    return modifiers_.empty() ? nullptr : find_type(modifiers_.back());
}

const Operand *Decoder::peek_operand() const
{
    const std::vector<Operand> &operands = statement_.operands;
    return operands_taken_ < operands.size() ? &unwrapped(operands[operands_taken_]) : nullptr;
}

const Operand &Decoder::operand()
{
    if (peek_operand() == nullptr) {
        refuse("an operand is missing");
    }
    return statement_.operands[operands_taken_++];
}

unsigned Decoder::output()
{
    return register_of(unwrapped(operand()));
}

std::vector<unsigned> Decoder::outputs()
{
    std::vector<unsigned> numbers;
    for (const Operand &item : items_of(operand())) {
        numbers.push_back(register_of(item));
    }
    return numbers;
}

Input Decoder::input(Type type)
{
    const Operand &given = unwrapped(operand());
    if (given.negated || given.is_address) {
        refuse("expected a plain value");
    }
    return {slot_of(given, type), whole_register(type)};
}

std::vector<Input> Decoder::inputs(Type type)
{
    std::vector<Input> values;
    for (const Operand &item : items_of(operand())) {
        values.push_back({slot_of(item, type), whole_register(type)});
    }
    return values;
}

Condition Decoder::condition()
{
    const Operand &given = operand();
    return {slot_of(given, predicate), given.negated};
}

Address Decoder::address()
{
    Operand base = operand();
    if (!base.is_address || !base.items.empty()) {
        refuse("expected an address");
    }
    const uint64_t offset = std::exchange(base.offset, 0);
    const bool is_short = base.kind == Operand::Kind::register_ && base.bits == 32;
    return {{slot_of(base, u64), is_short ? u32 : u64}, offset};
}

Slot Decoder::constant(uint64_t value)
{
    const Row *&row = layout.constants[value];
    if (row == nullptr) {
        layout.program.constants.emplace_back().fill(value);
        row = &layout.program.constants.back();
    }
    return {row, 0};
}

void Decoder::refuse(const std::string &reason) const
{
    throw Unsupported("`" + std::string(statement_.text) + "`: " + reason);
}

Slot Decoder::slot_of(const Operand &operand, const Type &type)
{
    if (operand.kind == Operand::Kind::integer || operand.kind == Operand::Kind::real) {
        // Any integer but 0 is a true predicate.
        const uint64_t bits = literal_bits(operand, type) + operand.offset;
        return constant(type.bits == 1 ? static_cast<uint64_t>(bits != 0) : bits);
    }
    if (operand.kind == Operand::Kind::variable) {
        return constant(layout.addresses.at(operand.variable) + operand.offset);
    }
    if (operand.name == "WARP_SZ") {
        return constant(warp_lanes);
    }
    for (const NamedSpecial &special : specials) {
        if (operand.name == special.name) {
            return {nullptr, special.number};
        }
    }
    return {nullptr, register_of(operand)};
}

unsigned Decoder::register_of(const Operand &operand) const
{
    if (operand.name == "_") {
        return discarded;
    }
    if (operand.kind != Operand::Kind::register_ || operand.offset != 0) {
        refuse(operand.name.empty() ? "expected a register"
                                    : std::string(operand.name) + " is not known");
    }
    return layout.frames.at(&routine).first_register + static_cast<unsigned>(operand.value);
}

} // namespace sim::ptx
