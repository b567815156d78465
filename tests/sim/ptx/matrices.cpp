// ldmatrix, stmatrix and mma. A matrix is spread over a warp: lanes 4r to 4r+3 hold row r.
#include <algorithm>

#include "decoder.h"

namespace sim::ptx
{

namespace
{

constexpr unsigned tile_rows = 8;
constexpr unsigned lanes_per_row = 4;
constexpr size_t row_bytes = 16;

Action for_whole_warp(Decoder &decoder, Action action)
{
    decoder.ignore({"sync", "aligned"});
    return when_members_meet(decoder, {decoder.constant(~Lanes{0}), u32}, std::move(action));
}

// The 8x8 matrices of 16-bit elements that ldmatrix and stmatrix move.
class Tiles
{
  public:
    Tiles(Decoder &decoder, Address address, size_t count)
        : address_(address), space_(take_space(decoder)), transposed_(decoder.take("trans"))
    {
        if (!decoder.take("m8n8") || !decoder.take("b16") ||
            !decoder.take("x" + std::to_string(count))) {
            decoder.refuse("the shape is not simulated");
        }
    }

    // Where one half of a lane's register lies. Lane 8t + r gives the address of tile t's row r.
    char *element(Warp &warp, unsigned tile, unsigned lane, unsigned half, bool is_store) const
    {
        unsigned row = lane / lanes_per_row;
        unsigned column = lane % lanes_per_row * 2 + half;
        if (transposed_) {
            std::swap(row, column);
        }
        const unsigned owner = tile * tile_rows + row;
        return locate(warp, owner, space_, address_.at(warp, owner), row_bytes, is_store) +
               size_t{2} * column;
    }

  private:
    Address address_;
    Space space_;
    bool transposed_;
};

Action load_matrices(Decoder &decoder)
{
    const std::vector<unsigned> outputs = decoder.outputs();
    const Tiles tiles(decoder, decoder.address(), outputs.size());
    return for_whole_warp(decoder, [=](Warp &warp, Lanes lanes) {
        std::array<Row, 4> loaded{}; // an output may be the address's own register
        for (unsigned tile = 0; tile < outputs.size(); tile++) {
            each_lane(lanes, [&](unsigned lane) {
                for (unsigned half = 0; half < 2; half++) {
                    loaded.at(tile)[lane] |=
                        read_bytes(tiles.element(warp, tile, lane, half, false), 2) << (16 * half);
                }
            });
        }
        for (unsigned tile = 0; tile < outputs.size(); tile++) {
            warp.registers[outputs[tile]] = loaded[tile];
        }
    });
}

Action store_matrices(Decoder &decoder)
{
    const Address address = decoder.address();
    const std::vector<Input> values = decoder.inputs(u32);
    const Tiles tiles(decoder, address, values.size());
    return for_whole_warp(decoder, [=](Warp &warp, Lanes lanes) {
        for (unsigned tile = 0; tile < values.size(); tile++) {
            each_lane(lanes, [&](unsigned lane) {
                for (unsigned half = 0; half < 2; half++) {
                    write_bytes(tiles.element(warp, tile, lane, half, true),
                                values[tile].at(warp, lane) >> (16 * half), 2);
                }
            });
        }
    });
}

// One operand of mma: its registers, each with one or more elements packed in it.
struct Fragment {
    Type type;
    std::vector<Input> registers;

    unsigned per_register() const
    {
        return 32 / type.bits;
    }

    // The lane's element of this number, counting through its registers.
    double element(const Warp &warp, unsigned lane, unsigned number) const
    {
        const uint64_t bits = registers[number / per_register()].at(warp, lane) >>
                              (number % per_register() * type.bits);
        return type.is_real() ? widen(bits, type)
                              : static_cast<double>(static_cast<int64_t>(type.extend(bits)));
    }

    // Element k of a row of A, or a column of B. A has two sets of 8 such lines, and B has one.
    double along(const Warp &warp, unsigned line, unsigned k, unsigned sets) const
    {
        const unsigned word = k / per_register();
        const unsigned lane = line % tile_rows * lanes_per_row + word % lanes_per_row;
        const unsigned in_register = word / lanes_per_row * sets + line / tile_rows;
        return element(warp, lane, in_register * per_register() + k % per_register());
    }
};

// D = A B + C, for the shapes m16n8kK.
Action multiply_matrices(Decoder &decoder)
{
    const std::array<Type, 4> types{decoder.type(), decoder.type(), decoder.type(), decoder.type()};
    const std::vector<unsigned> outputs = decoder.outputs();
    const Fragment a{types[1], decoder.inputs(u32)};
    const Fragment b{types[2], decoder.inputs(u32)};
    const Fragment c{types[3], decoder.inputs(u32)};
    const Type result = types[0];
    const bool saturates = decoder.take("satfinite");
    const auto depth = static_cast<unsigned>(b.registers.size()) * lanes_per_row * b.per_register();
    if (!decoder.take("m16n8k" + std::to_string(depth)) || !decoder.take("row") ||
        !decoder.take("col") || a.registers.size() != 2 * b.registers.size() ||
        outputs.size() != result.bytes() || c.registers.size() != c.type.bytes()) {
        decoder.refuse("the shape is not simulated");
    }
    return for_whole_warp(decoder, [=](Warp &warp, Lanes lanes) {
        std::array<Row, 4> sums{};
        each_lane(lanes, [&](unsigned lane) {
            for (unsigned number = 0; number < 4; number++) {
                const unsigned row = lane / lanes_per_row + number / 2 * tile_rows;
                const unsigned column = lane % lanes_per_row * 2 + number % 2;
                double sum = c.element(warp, lane, number);
                for (unsigned k = 0; k < depth; k++) {
                    sum += a.along(warp, row, k, 2) * b.along(warp, column, k, 1);
                }
                sum = saturates ? std::clamp<double>(sum, INT32_MIN, INT32_MAX) : sum;
                const uint64_t bits = result.is_real() ? narrow(sum, result)
                                                       : static_cast<int64_t>(sum) & result.mask();
                sums[number * result.bits / 32][lane] |= bits << (number * result.bits % 32);
            }
        });
        for (size_t index = 0; index < outputs.size(); index++) {
            warp.registers[outputs[index]] = sums[index];
        }
    });
}

} // namespace

Action decode_matrix(Decoder &decoder)
{
    if (decoder.is("ldmatrix")) {
        return load_matrices(decoder);
    }
    if (decoder.is("stmatrix")) {
        return store_matrices(decoder);
    }
    return decoder.is("mma") ? multiply_matrices(decoder) : nullptr;
}

} // namespace sim::ptx
