// What host-compiled kernels and interpreted ones share: the order of blocks, and the clock.
#pragma once

#include <ctime>
#include <numeric>
#include <utility>

#include "abi.h"

namespace sim
{

inline uint64_t volume(Dim size)
{
    return uint64_t{size.x} * size.y * size.z;
}

inline Dim unflatten(uint64_t rank, Dim size)
{
    if (rank < size.x) {
        return {static_cast<unsigned>(rank), 0, 0};
    }
    return {static_cast<unsigned>(rank % size.x), static_cast<unsigned>(rank / size.x % size.y),
            static_cast<unsigned>(rank / size.x / size.y)};
}

// A kernel may assume no order, so blocks start in the middle and go in strides.
class BlockOrder
{
  public:
    explicit BlockOrder(uint64_t count)
        : count_(count), stride_(count * 5 / 8 + 1), rank_(count / 2)
    {
        while (std::gcd(stride_, count) != 1) {
            stride_++;
        }
    }

    uint64_t next()
    {
        return std::exchange(rank_, (rank_ + stride_) % count_);
    }

  private:
    uint64_t count_, stride_, rank_;
};

// The simulated clock runs at 1 GHz.
inline long long clock_cycles()
{
    timespec now{};
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

} // namespace sim
