// A PTX module as it is written, with its names resolved.
#pragma once

#include <deque>
#include <stdexcept>
#include <string>
#include <vector>

#include "../device/abi.h"
#include "types.h"

namespace sim::ptx
{

// Thrown for PTX that is wrong, or that this interpreter lacks.
struct Unsupported : std::runtime_error {
    using std::runtime_error::runtime_error;
};

// A device function's parameters are local variables. Constants are global ones.
enum class Space : uint8_t { generic, global, shared, local, parameter };

struct Variable {
    // An initial value that is another global variable's address.
    struct Pointer {
        size_t at;
        const Variable *target;
        uint64_t offset;
    };

    std::string name;
    Space space;
    size_t bytes, alignment;
    bool is_external; // for shared memory: its size is given at the launch
    size_t offset;    // among the module's global variables, or a kernel's parameters
    std::string initial;
    std::vector<Pointer> pointers;
};

struct Operand {
    // A name is a special register's or a function's. A list is {a, b}, (a, b) or a|b.
    enum class Kind : uint8_t { register_, integer, real, variable, label, name, list };

    Kind kind = Kind::list;
    bool negated = false;
    bool is_address = false;
    unsigned bits = 0;  // of a register, or of a real that is written in hexadecimal
    uint64_t value = 0; // a register's number, a literal's bits, or a label's statement
    uint64_t offset = 0;
    const Variable *variable = nullptr;
    std::string_view name;
    std::vector<Operand> items;
};

struct Statement {
    std::string_view text;
    std::string_view opcode;
    std::vector<std::string_view> modifiers; // without their dots
    std::vector<Operand> operands;
    Operand guard; // an empty list if it has none
};

// A kernel or a device function.
struct Routine {
    std::string name;
    bool is_kernel = false;
    bool has_body = false;
    std::vector<const Variable *> results, parameters;
    size_t parameter_bytes = 0;
    unsigned max_threads = max_block_threads;
    Dim required_block{}; // zeros if any will do
    unsigned registers = 0;
    std::vector<Statement> statements;
};

struct Source {
    std::string text;                 // the views above point into it
    unsigned version = 0, target = 0; // 8.0 is 80
    std::deque<Variable> variables;
    std::deque<Routine> routines;
    size_t global_bytes = 0;
};

// Fills in the rest from `text`.
void parse(Source &source);
// A real is converted to the type that it is used as.
uint64_t literal_bits(const Operand &literal, const Type &type);

inline size_t align_up(size_t offset, size_t alignment)
{
    return (offset + alignment - 1) / alignment * alignment;
}

} // namespace sim::ptx
