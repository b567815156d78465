// Lays out a kernel with the functions and variables that it can reach, then decodes them.
#include <algorithm>
#include <set>

#include "decoder.h"

namespace sim::ptx
{

namespace
{

constexpr size_t widest_access = 16;

class Translator
{
  public:
    Translator(const Source &source, Program &program, uintptr_t globals)
        : layout_{source, program, {}, {}, {}}, globals_(globals)
    {
    }

    void translate(const Routine &kernel)
    {
        Program &program = layout_.program;
        program.registers = special_count;
        program.parameter_bytes = kernel.parameter_bytes;
        place(kernel);
        program.local_bytes = align_up(program.local_bytes, widest_access);
        // Every array of dynamic shared memory starts just after the static ones.
        for (const Variable *variable : dynamic_shared_) {
            program.shared_bytes = align_up(program.shared_bytes, variable->alignment);
        }
        for (const Variable *variable : dynamic_shared_) {
            layout_.addresses[variable] = program.shared_bytes;
        }
        // A routine may run off its end.
        const Statement last{"ret", "ret", {}, {}, {}};
        for (const Routine *routine : order_) {
            for (const Statement &statement : routine->statements) {
                program.steps.push_back(Decoder(layout_, *routine, statement).decode());
            }
            program.steps.push_back(Decoder(layout_, *routine, last).decode());
        }
    }

  private:
    void place(const Routine &routine)
    {
        if (callers_.count(&routine) != 0) {
            throw Unsupported(routine.name + " is recursive, which is not simulated");
        }
        if (layout_.frames.count(&routine) != 0) {
            return;
        }
        unsigned &registers = layout_.program.registers;
        layout_.frames[&routine] = {steps_, registers, registers + routine.registers};
        order_.push_back(&routine);
        steps_ += routine.statements.size() + 1;
        registers += routine.registers + 1;
        for (const auto *list : {&routine.results, &routine.parameters}) {
            for (const Variable *variable : *list) {
                place(*variable);
            }
        }
        callers_.insert(&routine);
        for (const Statement &statement : routine.statements) {
            place(statement.operands);
        }
        callers_.erase(&routine);
    }

    void place(const std::vector<Operand> &operands)
    {
        for (const Operand &operand : operands) {
            place(operand.items);
            if (operand.variable != nullptr) {
                place(*operand.variable);
            } else if (const Routine *function = layout_.find_function(operand.name)) {
                place(*function);
            }
        }
    }

    void place(const Variable &variable)
    {
        const auto [entry, is_new] = layout_.addresses.try_emplace(&variable);
        if (!is_new) {
            return;
        }
        const auto append = [&](size_t &used) {
            used = align_up(used, variable.alignment) + variable.bytes;
            return used - variable.bytes;
        };
        if (variable.space == Space::shared && variable.is_external) {
            dynamic_shared_.push_back(&variable);
        } else if (variable.is_external) {
            throw Unsupported(variable.name + " is defined in another module");
        } else if (variable.space == Space::shared) {
            entry->second = append(layout_.program.shared_bytes);
        } else if (variable.space == Space::local) {
            entry->second = append(layout_.program.local_bytes);
        } else {
            const uint64_t base = variable.space == Space::global ? globals_ : first_parameter;
            entry->second = base + variable.offset;
        }
    }

    Layout layout_;
    uintptr_t globals_;
    unsigned steps_ = 0;
    std::vector<const Routine *> order_;
    std::set<const Routine *> callers_;
    std::vector<const Variable *> dynamic_shared_;
};

} // namespace

const Routine *Layout::find_function(std::string_view name) const
{
    const auto found =
        std::find_if(source.routines.begin(), source.routines.end(), [&](const Routine &routine) {
            return routine.has_body && !routine.is_kernel && routine.name == name;
        });
    return found != source.routines.end() ? &*found : nullptr;
}

std::shared_ptr<const Program> translate(const Source &source, const Routine &kernel,
                                         uintptr_t globals)
{
    const auto program = std::make_shared<Program>();
    Translator(source, *program, globals).translate(kernel);
    return program;
}

void initialise_globals(const Source &source, char *globals)
{
    for (const Variable &variable : source.variables) {
        if (variable.space == Space::global) {
            variable.initial.copy(globals + variable.offset, variable.bytes);
        }
        for (const Variable::Pointer &pointer : variable.pointers) {
            const char *address = globals + pointer.target->offset + pointer.offset;
            memcpy(globals + variable.offset + pointer.at, &address, sizeof address);
        }
    }
}

} // namespace sim::ptx
