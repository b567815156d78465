// The modifiers that shape an instruction's real operands and its result.
#pragma once

#include <algorithm>

#include "decoder.h"

namespace sim::ptx
{

struct RealFormat {
    Type type;
    bool flushes = false;   // .ftz
    bool saturates = false; // .sat
    bool rectifies = false; // .relu

    double read(uint64_t bits) const
    {
        return widen(flushes ? flush_subnormal(bits, type) : bits, type);
    }

    uint64_t write(double value) const
    {
        if (saturates) { // NaN becomes 0
            value = value > 0 ? std::min(value, 1.0) : 0;
        }
        const uint64_t bits = narrow(rectifies && value < 0 ? 0 : value, type);
        return flushes ? flush_subnormal(bits, type) : bits;
    }
};

// The host's rounding direction for .rn, .rz, .rm or .rp, followed by `suffix`; -1 if it has none.
int take_rounding(Decoder &decoder, const std::string &suffix = "");
Action with_rounding(int direction, Action action);

} // namespace sim::ptx
