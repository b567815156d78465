#include "tokens.h"

#include <algorithm>
#include <cstdlib>

namespace sim::ptx
{

namespace
{

bool is_digit(char letter)
{
    return letter >= '0' && letter <= '9';
}

bool is_in_name(char letter)
{
    return (letter >= 'a' && letter <= 'z') || (letter >= 'A' && letter <= 'Z') ||
           is_digit(letter) || letter == '_' || letter == '$' || letter == '%';
}

size_t after(std::string_view text, std::string_view end, size_t from)
{
    return std::min(text.find(end, from), text.size() - end.size()) + end.size();
}

size_t skip_blanks_and_comments(std::string_view text, size_t at)
{
    while (at < text.size()) {
        if (text.substr(at, 2) == "//" || text.substr(at, 2) == "/*") {
            at = after(text, text[at + 1] == '/' ? "\n" : "*/", at + 2);
        } else if (text[at] == ' ' || (text[at] >= '\t' && text[at] <= '\r')) {
            at++;
        } else {
            break;
        }
    }
    return at;
}

size_t token_length(std::string_view rest)
{
    if (rest.empty() || rest[0] == '"') {
        return rest.empty() ? 0 : after(rest, "\"", 1);
    }
    size_t length = 1;
    while ((is_in_name(rest[0]) || rest[0] == '.') && length < rest.size()) {
        if (rest[0] == '.' && rest.substr(length, 2) == "::") {
            length += 2;
        } else if (is_in_name(rest[length]) || (is_digit(rest[0]) && rest[length] == '.')) {
            length++;
        } else {
            break;
        }
    }
    return length;
}

} // namespace

Tokens::Tokens(std::string_view text) : text_(text)
{
    scan(0);
}

void Tokens::scan(size_t from)
{
    const std::string_view rest = text_.substr(skip_blanks_and_comments(text_, from));
    token_ = rest.substr(0, token_length(rest));
}

std::string_view Tokens::next()
{
    const std::string_view token = token_;
    if (token.empty()) {
        fail("the text ends too soon");
    }
    scan(token.data() + token.size() - text_.data());
    return token;
}

bool Tokens::take(std::string_view wanted)
{
    return token_ == wanted && !next().empty();
}

void Tokens::expect(std::string_view wanted)
{
    if (!take(wanted)) {
        fail("expected " + std::string(wanted));
    }
}

void Tokens::skip_line()
{
    scan(after(text_, "\n", token_.data() - text_.data()));
}

bool Tokens::at_directive() const
{
    return token_.size() > 1 && token_[0] == '.';
}

bool Tokens::at_number() const
{
    return token_ == "-" || (!token_.empty() && is_digit(token_[0]));
}

bool Tokens::at_name() const
{
    return !token_.empty() && is_in_name(token_[0]) && !is_digit(token_[0]);
}

std::string_view Tokens::name()
{
    if (!at_name()) {
        fail("expected a name");
    }
    return next();
}

Operand Tokens::number()
{
    const bool negative = take("-");
    const std::string digits(token_);
    const std::string_view prefix = token_.substr(0, 2);
    Operand literal;
    char *end = nullptr;
    if (prefix == "0f" || prefix == "0F" || prefix == "0d" || prefix == "0D") {
        literal.kind = Operand::Kind::real;
        literal.bits = prefix == "0f" || prefix == "0F" ? 32 : 64;
        literal.value = strtoull(digits.c_str() + 2, &end, 16);
        literal.value ^= static_cast<uint64_t>(negative) << (literal.bits - 1);
    } else if (digits.find('.') != std::string::npos) {
        literal.kind = Operand::Kind::real;
        literal.bits = 64;
        literal.value = reinterpret<uint64_t>(strtod(digits.c_str(), &end) * (negative ? -1 : 1));
    } else {
        const bool is_binary = prefix == "0b" || prefix == "0B";
        literal.kind = Operand::Kind::integer;
        literal.value = strtoull(digits.c_str() + (is_binary ? 2 : 0), &end, is_binary ? 2 : 0);
        literal.value = negative ? 0 - literal.value : literal.value;
        end += *end == 'U' ? 1 : 0;
    }
    if (*end != '\0') {
        fail("expected a number");
    }
    next();
    return literal;
}

uint64_t Tokens::integer()
{
    const Operand literal = number();
    if (literal.kind != Operand::Kind::integer) {
        fail("expected an integer");
    }
    return literal.value;
}

void Tokens::fail(const std::string &problem) const
{
    const auto line = 1 + std::count(text_.begin(), token_.begin(), '\n');
    throw Unsupported("line " + std::to_string(line) + ", at `" + std::string(token_) +
                      "`: " + problem);
}

} // namespace sim::ptx
