// Finds the PTX in a cubin. Triton's always has it; NVRTC's and Numba's do with line information.
#include <elf.h>

#include <algorithm>

#include "interpreter.h"

namespace sim::ptx
{

namespace
{

template <class Header>
Header read(const char *at)
{
    Header header;
    memcpy(&header, at, sizeof header);
    return header;
}

} // namespace

std::optional<std::string> ptx_in_cubin(const char *cubin)
{
    const auto file = read<Elf64_Ehdr>(cubin);
    const auto section = [&](size_t index) {
        return read<Elf64_Shdr>(cubin + file.e_shoff + index * file.e_shentsize);
    };
    std::string text;
    for (size_t index = 0; index < file.e_shnum; index++) {
        const Elf64_Shdr header = section(index);
        const std::string_view name = cubin + section(file.e_shstrndx).sh_offset + header.sh_name;
        // A linked cubin has one such section for each of its parts, with a number after the name.
        if (name.rfind(".nv_debug_ptx_txt", 0) == 0) {
            text.append(cubin + header.sh_offset, header.sh_size).push_back('\n');
        }
    }
    std::replace(text.begin(), text.end(), '\0', '\n');
    return text.empty() ? std::nullopt : std::optional(text);
}

} // namespace sim::ptx
