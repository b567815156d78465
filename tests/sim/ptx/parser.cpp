// Turns PTX into a Source. It knows the grammar and the scopes, and no instruction's meaning.
#include <algorithm>
#include <optional>
#include <unordered_map>

#include "tokens.h"

namespace sim::ptx
{

namespace
{

struct Scope {
    // `%r<5>` declares %r0 to %r4.
    struct Registers {
        uint64_t count;
        unsigned bits;
    };

    std::unordered_map<std::string_view, Operand> names;
    std::unordered_map<std::string_view, Registers> families;
    std::unordered_map<std::string_view, size_t> labels;
    size_t first_statement = 0;
};

std::optional<Space> space_named(std::string_view directive)
{
    if (directive == ".global" || directive == ".const") {
        return Space::global;
    }
    if (directive == ".local" || directive == ".param") {
        return Space::local;
    }
    return directive == ".shared" ? std::optional(Space::shared) : std::nullopt;
}

class Parser
{
  public:
    explicit Parser(Source &source) : source_(source), tokens_(source.text), scopes_(1)
    {
    }

    void read_module()
    {
        while (!tokens_.peek().empty()) {
            if (tokens_.take(".version")) {
                const double version = reinterpret<double>(tokens_.number().value);
                source_.version = static_cast<unsigned>(version * 10.001);
            } else if (tokens_.take(".target")) {
                read_target();
            } else if (tokens_.take(".address_size")) {
                tokens_.expect("64");
            } else if (tokens_.take(".section")) {
                while (tokens_.next() != "}") { // debugging information
                }
            } else if (!skip_hint()) {
                read_definition();
            }
        }
    }

  private:
    void read_target()
    {
        do {
            const std::string name(tokens_.name());
            if (name.rfind("sm_", 0) == 0) {
                source_.target = strtoul(name.c_str() + strlen("sm_"), nullptr, 10);
            }
        } while (tokens_.take(","));
    }

    bool skip_hint()
    {
        if (tokens_.peek() == ".loc" || tokens_.peek() == ".file") {
            tokens_.skip_line();
            return true;
        }
        const bool is_pragma = tokens_.take(".pragma");
        while (is_pragma && tokens_.next() != ";") {
        }
        return is_pragma;
    }

    void read_definition()
    {
        const bool is_external = tokens_.take(".extern");
        (void)(tokens_.take(".visible") || tokens_.take(".weak") || tokens_.take(".common"));
        if (tokens_.peek() == ".entry" || tokens_.peek() == ".func") {
            read_routine(tokens_.next() == ".entry");
        } else {
            read_variable(is_external);
            tokens_.expect(";");
        }
    }

    Variable &read_variable(bool is_external)
    {
        const std::optional<Space> space = space_named(tokens_.peek());
        if (!space) {
            tokens_.fail("unknown directive");
        }
        tokens_.next();
        Variable &variable = source_.variables.emplace_back();
        variable.space = *space;
        variable.is_external = is_external;
        const Type &type = read_element(variable);
        const std::string_view name = tokens_.name();
        variable.name = name;
        while (tokens_.take("[")) {
            variable.bytes *= tokens_.peek() == "]" ? 0 : tokens_.integer();
            tokens_.expect("]");
        }
        Operand &entry = scopes_.back().names[name];
        // Linked modules declare each other's variables, before or after the definition.
        if (!is_external || entry.variable == nullptr) {
            entry.kind = Operand::Kind::variable;
            entry.variable = &variable;
        }
        if (tokens_.take("=")) {
            read_initial(variable, type);
            variable.bytes = std::max(variable.bytes, variable.initial.size());
        }
        if (variable.space == Space::global) {
            variable.offset = align_up(source_.global_bytes, variable.alignment);
            source_.global_bytes = variable.offset + variable.bytes;
        }
        return variable;
    }

    // Sets the variable's size and alignment to those of one element.
    const Type &read_element(Variable &variable)
    {
        const Type *type = nullptr;
        size_t alignment = 0;
        size_t count = 1;
        while (tokens_.at_directive()) {
            if (tokens_.take(".align")) {
                alignment = tokens_.integer();
            } else if (tokens_.peek() == ".v2" || tokens_.peek() == ".v4") {
                count = tokens_.next() == ".v2" ? 2 : 4;
            } else if (tokens_.take(".ptr")) { // what follows describes the memory pointed to
                while (tokens_.at_directive() || tokens_.at_number()) {
                    tokens_.next();
                }
            } else {
                type = &read_type();
            }
        }
        if (type == nullptr || type->bytes() == 0) {
            tokens_.fail("expected a type");
        }
        variable.bytes = count * type->bytes();
        variable.alignment = alignment != 0 ? alignment : variable.bytes;
        return *type;
    }

    const Type &read_type()
    {
        const Type *type = tokens_.at_directive() ? find_type(tokens_.peek().substr(1)) : nullptr;
        if (type == nullptr) {
            tokens_.fail("unknown type");
        }
        tokens_.next();
        return *type;
    }

    void read_initial(Variable &variable, const Type &type)
    {
        if (tokens_.take("{")) {
            do {
                read_initial(variable, type);
            } while (tokens_.take(","));
            tokens_.expect("}");
            return;
        }
        uint64_t value = 0;
        if (tokens_.at_number()) {
            value = literal_bits(tokens_.number(), type);
        } else {
            const bool is_generic = tokens_.take("generic") && tokens_.take("(");
            const Variable *target = look_up(tokens_.name()).variable;
            if (target == nullptr || target->space != Space::global || type.bits != 64 ||
                (is_generic && !tokens_.take(")"))) {
                tokens_.fail("expected the address of a global variable");
            }
            variable.pointers.push_back({variable.initial.size(), target, read_offset()});
        }
        variable.initial.append(reinterpret_cast<const char *>(&value), type.bytes());
    }

    void read_routine(bool is_kernel)
    {
        routine_ = &source_.routines.emplace_back();
        routine_->is_kernel = is_kernel;
        scopes_.emplace_back();
        read_parameters(routine_->results);
        routine_->name = tokens_.name();
        read_parameters(routine_->parameters);
        read_tuning();
        routine_->has_body = !tokens_.take(";");
        if (routine_->has_body) {
            tokens_.expect("{");
            read_block();
        }
        scopes_.pop_back();
    }

    void read_parameters(std::vector<const Variable *> &list)
    {
        if (!tokens_.take("(") || tokens_.take(")")) {
            return;
        }
        do {
            Variable &parameter = read_variable(false);
            list.push_back(&parameter);
            if (routine_->is_kernel) {
                parameter.space = Space::parameter;
                parameter.offset = align_up(routine_->parameter_bytes, parameter.alignment);
                routine_->parameter_bytes = parameter.offset + parameter.bytes;
            }
        } while (tokens_.take(","));
        tokens_.expect(")");
    }

    void read_tuning()
    {
        while (tokens_.at_directive()) {
            if (tokens_.take(".maxntid")) {
                const Dim most = read_dimensions();
                routine_->max_threads = most.x * most.y * most.z;
            } else if (tokens_.take(".reqntid")) {
                routine_->required_block = read_dimensions();
            } else if (tokens_.take(".minnctapersm") || tokens_.take(".maxnreg")) {
                tokens_.integer();
            } else if (!tokens_.take(".noreturn") && !skip_hint()) {
                tokens_.fail("unknown directive");
            }
        }
    }

    Dim read_dimensions()
    {
        const auto x = static_cast<unsigned>(tokens_.integer());
        const auto y = static_cast<unsigned>(tokens_.take(",") ? tokens_.integer() : 1);
        return {x, y, static_cast<unsigned>(tokens_.take(",") ? tokens_.integer() : 1)};
    }

    // From just after its opening brace.
    void read_block()
    {
        std::vector<Statement> &statements = routine_->statements;
        scopes_.emplace_back().first_statement = statements.size();
        while (!tokens_.take("}")) {
            if (tokens_.take("{")) {
                read_block();
            } else if (tokens_.take(".reg")) {
                read_registers();
            } else if (!tokens_.at_directive()) {
                read_label_or_statement();
            } else if (!skip_hint()) {
                read_variable(tokens_.take(".extern"));
                tokens_.expect(";");
            }
        }
        // A label can be used before it is defined, so it is resolved as its scope ends.
        const Scope &scope = scopes_.back();
        for (size_t at = scope.first_statement; at < statements.size(); at++) {
            for (Operand &operand : statements[at].operands) {
                if (operand.kind == Operand::Kind::name && scope.labels.count(operand.name) != 0) {
                    operand.kind = Operand::Kind::label;
                    operand.value = scope.labels.at(operand.name);
                }
            }
        }
        scopes_.pop_back();
    }

    void read_registers()
    {
        const Type &type = read_type();
        const unsigned bits = type.bits * type.packed;
        do {
            const std::string_view name = tokens_.name();
            if (tokens_.take("<")) {
                scopes_.back().families[name] = {tokens_.integer(), bits};
                tokens_.expect(">");
            } else {
                add_register(scopes_.back(), name, bits);
            }
        } while (tokens_.take(","));
        tokens_.expect(";");
    }

    Operand add_register(Scope &scope, std::string_view name, unsigned bits)
    {
        Operand &operand = scope.names[name];
        operand.kind = Operand::Kind::register_;
        operand.bits = bits;
        operand.value = routine_->registers++;
        return operand;
    }

    Operand look_up(std::string_view name)
    {
        const std::string_view family = name.substr(0, name.find_last_not_of("0123456789") + 1);
        for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
            if (const auto found = scope->names.find(name); found != scope->names.end()) {
                return found->second;
            }
            const auto registers = scope->families.find(family);
            if (registers != scope->families.end() && family != name &&
                strtoull(&name[family.size()], nullptr, 10) < registers->second.count) {
                return add_register(*scope, name, registers->second.bits);
            }
        }
        Operand unknown;
        unknown.kind = Operand::Kind::name;
        unknown.name = name;
        return unknown;
    }

    void read_label_or_statement()
    {
        const std::string_view first = tokens_.peek();
        Statement statement;
        if (tokens_.take("@")) {
            statement.guard = read_term();
        }
        statement.opcode = tokens_.name();
        if (tokens_.take(":")) {
            scopes_.back().labels[statement.opcode] = routine_->statements.size();
            return;
        }
        while (tokens_.at_directive()) {
            statement.modifiers.push_back(tokens_.next().substr(1));
        }
        read_operands(statement.operands, ";");
        const std::string_view rest = std::string_view(source_.text).substr(offset_of(first));
        statement.text = rest.substr(0, rest.find(';'));
        routine_->statements.push_back(std::move(statement));
    }

    size_t offset_of(std::string_view token) const
    {
        return token.begin() - source_.text.data();
    }

    void read_operands(std::vector<Operand> &operands, std::string_view end)
    {
        if (tokens_.take(end)) {
            return;
        }
        do {
            operands.push_back(read_operand());
        } while (tokens_.take(","));
        tokens_.expect(end);
    }

    Operand read_operand()
    {
        Operand operand;
        if (tokens_.peek() == "{" || tokens_.peek() == "(") {
            read_operands(operand.items, tokens_.next() == "{" ? "}" : ")");
            return operand;
        }
        const bool is_address = tokens_.take("[");
        Operand term = read_term();
        term.is_address = is_address;
        term.offset = read_offset();
        while (is_address && tokens_.take(",")) { // a texture's or a tensor's coordinates
            term.items.push_back(read_operand());
        }
        if (is_address) {
            tokens_.expect("]");
        }
        if (!tokens_.take("|")) {
            return term;
        }
        operand.items = {term, read_term()};
        return operand;
    }

    uint64_t read_offset()
    {
        return tokens_.take("+") || tokens_.peek() == "-" ? tokens_.integer() : 0;
    }

    Operand read_term()
    {
        if (tokens_.at_number()) {
            return tokens_.number();
        }
        const bool negated = tokens_.take("!");
        std::string_view name = tokens_.name();
        if (tokens_.at_directive()) { // %tid.x
            name = std::string_view(source_.text)
                       .substr(offset_of(name), name.size() + tokens_.next().size());
        }
        Operand term = look_up(name);
        term.negated = negated;
        return term;
    }

    Source &source_;
    Tokens tokens_;
    std::deque<Scope> scopes_;
    Routine *routine_ = nullptr;
};

} // namespace

uint64_t literal_bits(const Operand &literal, const Type &type)
{
    if (literal.kind != Operand::Kind::real || !type.is_real() || literal.bits == type.bits) {
        return literal.value;
    }
    return narrow(widen(literal.value, literal.bits == 32 ? f32 : *find_type("f64")), type);
}

void parse(Source &source)
{
    Parser(source).read_module();
}

} // namespace sim::ptx
