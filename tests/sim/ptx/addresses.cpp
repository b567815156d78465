// The check that every load, store and atomic passes through.
#include "machine.h"

namespace sim::ptx
{

namespace
{

char *within(char *memory, size_t size, uint64_t offset, size_t bytes)
{
    if (!Span{0, size}.holds(offset, bytes)) {
        throw Fault(illegal_address);
    }
    return memory + offset;
}

char *in_global_memory(Run &run, uint64_t address, size_t bytes, bool is_store)
{
    if (!run.checked[0].holds(address, bytes) && !run.checked[1].holds(address, bytes)) {
        Span unwatched{};
        if (!run.launch.access(address, bytes, is_store, &unwatched)) {
            throw Fault(illegal_address);
        }
        run.checked = {unwatched, run.checked[0]};
    }
    return reinterpret_cast<char *>(address);
}

} // namespace

char *locate(Warp &warp, unsigned lane, Space space, uint64_t address, size_t bytes, bool is_store)
{
    if ((address & (bytes - 1)) != 0) {
        throw Fault(misaligned_address);
    }
    const uint64_t offset = address % window_bytes;
    if (space == Space::generic) {
        const uint64_t window = address - offset;
        space = window == shared_window ? Space::shared : Space::global;
        space = window == local_window ? Space::local : space;
    }
    Block &block = *warp.block;
    if (space == Space::global) {
        return in_global_memory(*block.run, address, bytes, is_store);
    }
    if (space == Space::shared) {
        return within(block.shared.data(), block.shared.size(), offset, bytes);
    }
    const Launch &launch = block.run->launch;
    if (offset >= first_parameter && !is_store) {
        return within(const_cast<char *>(launch.parameters), launch.program->parameter_bytes,
                      offset - first_parameter, bytes);
    }
    const size_t size = launch.program->local_bytes;
    return within(warp.local.data() + lane * size, size, offset, bytes);
}

} // namespace sim::ptx
