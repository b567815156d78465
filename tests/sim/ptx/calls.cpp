// Calls: to the module's own functions, and to the driver's for assert and printf.
#include <cstdio>

#include "decoder.h"

namespace sim::ptx
{

namespace
{

// Where a parameter lies in a lane's local memory.
struct Place {
    size_t offset, bytes;
};

// One lane's view of memory, for a function that the driver provides.
struct Caller {
    Warp &warp;
    unsigned lane;

    char *bytes_of(Place place) const
    {
        return &warp.local[lane * (warp.local.size() / warp_lanes) + place.offset];
    }

    uint64_t load(uint64_t address, size_t bytes) const
    {
        return read_bytes(locate(warp, lane, Space::generic, address, bytes, false), bytes);
    }

    uint64_t argument(Place place) const
    {
        return load(local_window + place.offset, place.bytes);
    }

    std::string text(uint64_t address) const
    {
        std::string letters;
        while (const uint64_t letter = load(address++, 1)) {
            letters.push_back(static_cast<char>(letter));
        }
        return letters;
    }

    std::string coordinates(Special first) const
    {
        const auto number = [&](unsigned axis) {
            return std::to_string(warp.registers[first + axis][lane]);
        };
        return "[" + number(0) + "," + number(1) + "," + number(2) + "]";
    }
};

std::vector<Place> places_of(const Layout &layout, const std::vector<const Variable *> &variables)
{
    std::vector<Place> places;
    places.reserve(variables.size());
    for (const Variable *variable : variables) {
        places.push_back({layout.addresses.at(variable), variable->bytes});
    }
    return places;
}

// Takes a list in parentheses, if one is next.
std::vector<Place> take_places(Decoder &decoder)
{
    const Operand *next = decoder.peek_operand();
    std::vector<const Variable *> variables;
    if (next != nullptr && next->kind != Operand::Kind::name) {
        for (const Operand &item : decoder.operand().items) {
            if (item.variable == nullptr || item.variable->space != Space::local) {
                decoder.refuse("only .param variables can be passed");
            }
            variables.push_back(item.variable);
        }
    }
    return places_of(decoder.layout, variables);
}

void copy_places(const Caller &caller, const std::vector<Place> &to, const std::vector<Place> &from)
{
    for (size_t index = 0; index < to.size(); index++) {
        memcpy(caller.bytes_of(to[index]), caller.bytes_of(from[index]),
               std::min(to[index].bytes, from[index].bytes));
    }
}

// A lane runs this twice: once to enter the function, and once more to fetch its results.
Action call_function(Decoder &decoder, const Routine &function, const std::vector<Place> &results,
                     const std::vector<Place> &arguments)
{
    const Layout::Frame frame = decoder.layout.frames.at(&function);
    const std::vector<Place> returned = places_of(decoder.layout, function.results);
    const std::vector<Place> parameters = places_of(decoder.layout, function.parameters);
    if (results.size() != returned.size() || arguments.size() != parameters.size()) {
        decoder.refuse("the call does not match the function");
    }
    decoder.steers();
    return [=](Warp &warp, Lanes lanes) {
        each_lane(lanes & warp.returning,
                  [&](unsigned lane) { copy_places({warp, lane}, results, returned); });
        each_lane(lanes & ~warp.returning, [&](unsigned lane) {
            copy_places({warp, lane}, parameters, arguments);
            warp.registers[frame.return_register][lane] = warp.next_step[lane] - 1;
            warp.next_step[lane] = frame.first_step;
        });
        warp.returning &= ~lanes;
    };
}

// The arguments are the message, file, line and function.
Action fail_assertion(const std::vector<Place> &arguments)
{
    return [=](Warp &warp, Lanes lanes) {
        each_lane(lanes, [&](unsigned lane) {
            const Caller caller{warp, lane};
            const auto text = [&](size_t index) {
                return caller.text(caller.argument(arguments[index]));
            };
            warp.block->run->outcome.errors +=
                text(1) + ":" + std::to_string(caller.argument(arguments[2])) + ": " + text(3) +
                ": block: " + caller.coordinates(block_x) +
                ", thread: " + caller.coordinates(thread_x) + " Assertion `" + text(0) +
                "` failed.\n";
        });
        throw Fault(failed_assert);
    };
}

template <class Value>
std::string formatted(const std::string &format, Value value)
{
    std::string text(std::max(snprintf(nullptr, 0, format.c_str(), value), 0), '\0');
    (void)snprintf(text.data(), text.size() + 1, format.c_str(), value);
    return text;
}

// `values` is the address of the arguments, each aligned to its own size.
std::string format_text(const Caller &caller, const std::string &format, uint64_t values)
{
    std::string text;
    for (size_t at = 0; at < format.size(); at++) {
        const size_t end = format.find_first_not_of("-+ #.0123456789hl", at + 1);
        const char kind = format[at] == '%' && end != std::string::npos ? format[end] : ' ';
        if (strchr("cdiouxXpeEfFgGaAs", kind) == nullptr) {
            text += format[at];
            at += kind == '%' ? 1 : 0;
            continue;
        }
        const std::string field = format.substr(at, end + 1 - at);
        const bool is_int = strchr("cdiouxX", kind) != nullptr && format[end - 1] != 'l';
        const size_t bytes = is_int ? 4 : 8;
        values = align_up(values, bytes) + bytes;
        const uint64_t value = caller.load(values - bytes, bytes);
        if (kind == 's') {
            text += formatted(field, caller.text(value).c_str());
        } else if (strchr("eEfFgGaA", kind) != nullptr) {
            text += formatted(field, reinterpret<double>(value));
        } else {
            text += is_int ? formatted(field, static_cast<int>(value)) : formatted(field, value);
        }
        at = end;
    }
    return text;
}

Action print(const std::vector<Place> &arguments)
{
    return [=](Warp &warp, Lanes lanes) {
        each_lane(lanes, [&](unsigned lane) {
            const Caller caller{warp, lane};
            warp.block->run->outcome.printed += format_text(
                caller, caller.text(caller.argument(arguments[0])), caller.argument(arguments[1]));
        });
    };
}

} // namespace

Action decode_call(Decoder &decoder)
{
    if (!decoder.is("call")) {
        return nullptr;
    }
    decoder.ignore({"uni"});
    const std::vector<Place> results = take_places(decoder);
    const std::string_view name = decoder.operand().name;
    const std::vector<Place> arguments = take_places(decoder);
    if (const Routine *function = decoder.layout.find_function(name)) {
        return call_function(decoder, *function, results, arguments);
    }
    if (name == "__assertfail" && arguments.size() == 5) {
        return fail_assertion(arguments);
    }
    if (name == "vprintf" && arguments.size() == 2) {
        return print(arguments);
    }
    decoder.refuse("the function is not in this module");
}

} // namespace sim::ptx
