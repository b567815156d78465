// Reads PTX a token at a time. A dot starts a new token, except inside a number.
#pragma once

#include "syntax.h"

namespace sim::ptx
{

class Tokens
{
  public:
    explicit Tokens(std::string_view text);

    // Empty at the end.
    std::string_view peek() const
    {
        return token_;
    }
    std::string_view next();
    bool take(std::string_view wanted);
    void expect(std::string_view wanted);
    void skip_line();

    bool at_directive() const;
    bool at_number() const;
    bool at_name() const;
    std::string_view name();
    // An integer or a real, with its sign.
    Operand number();
    uint64_t integer();

    [[noreturn]] void fail(const std::string &problem) const;

  private:
    void scan(size_t from);

    std::string_view text_, token_;
};

} // namespace sim::ptx
