#include "parameters.h"

#include <dlfcn.h>
#include <elf.h>

#include <cstdlib>
#include <cstring>
#include <utility>

namespace sim
{

namespace
{

template <class Value>
Value read(const char *at)
{
    Value value;
    memcpy(&value, at, sizeof value);
    return value;
}

struct FatBinary {
    uint32_t magic;
    uint16_t version, header_bytes;
    uint64_t bytes;
};

// One GPU's cubin, or PTX. Its contents follow its header.
struct Member {
    uint16_t kind, version;
    uint32_t header_bytes;
    uint64_t bytes;
    uint32_t packed_bytes;
    uint32_t unused[2];
    uint32_t capability;
    uint64_t name, flags, reserved, unpacked_bytes;
};

constexpr uint32_t fat_binary_magic = 0xba55ed50;
constexpr uint16_t cubin_kind = 2;
constexpr uint64_t packed_by_lz4 = 0x2000;
constexpr uint64_t packed_by_zstd = 0x8000;

// The records of a kernel's .nv.info section. A kernel with over 4 KiB of parameters has wide ones.
constexpr uint8_t format_with_payload = 4;
constexpr uint8_t parameter_record = 0x17;
constexpr uint8_t wide_parameter_record = 0x45;

struct Decompressors {
    size_t (*zstd)(void *, size_t, const void *, size_t);
    int (*lz4)(const char *, char *, int, int);
};

void *symbol_in(const char *file, const char *name)
{
    void *library = dlopen(file, RTLD_LAZY);
    return library != nullptr ? dlsym(library, name) : nullptr;
}

const Decompressors &decompressors()
{
    static const Decompressors found{
        reinterpret_cast<decltype(found.zstd)>(symbol_in("libzstd.so.1", "ZSTD_decompress")),
        reinterpret_cast<decltype(found.lz4)>(symbol_in("liblz4.so.1", "LZ4_decompress_safe"))};
    return found;
}

// Empty if it cannot be unpacked.
std::vector<char> unpack(const char *at)
{
    const auto member = read<Member>(at);
    const char *contents = at + member.header_bytes;
    if ((member.flags & (packed_by_lz4 | packed_by_zstd)) == 0) {
        return {contents, contents + member.bytes};
    }
    std::vector<char> cubin(member.unpacked_bytes);
    const auto &[zstd, lz4] = decompressors();
    size_t bytes = 0;
    if ((member.flags & packed_by_zstd) != 0 && zstd != nullptr) {
        bytes = zstd(cubin.data(), cubin.size(), contents, member.packed_bytes);
    } else if ((member.flags & packed_by_lz4) != 0 && lz4 != nullptr) {
        bytes = lz4(contents, cubin.data(), static_cast<int>(member.packed_bytes),
                    static_cast<int>(cubin.size()));
    }
    cubin.resize(bytes == cubin.size() ? bytes : 0);
    return cubin;
}

std::vector<Parameter> read_records(const char *at, const char *end)
{
    std::vector<Parameter> parameters;
    while (at < end) {
        const auto format = read<uint8_t>(at);
        const auto kind = read<uint8_t>(at + 1);
        if (kind == parameter_record || kind == wide_parameter_record) {
            const size_t index = read<uint16_t>(at + 8);
            const size_t bytes =
                kind == parameter_record ? read<uint32_t>(at + 12) >> 18U : read<uint16_t>(at + 12);
            parameters.resize(std::max(parameters.size(), index + 1));
            parameters[index] = {read<uint16_t>(at + 10), bytes};
        }
        at += 4 + (format == format_with_payload ? read<uint16_t>(at + 2) : 0);
    }
    return parameters;
}

} // namespace

void load_decompressors()
{
    decompressors();
}

ParameterTable ParameterTable::of_cubin(const char *cubin)
{
    ParameterTable table;
    table.read_cubin(cubin);
    return table;
}

ParameterTable ParameterTable::of_registered(const void *wrapper)
{
    ParameterTable table;
    table.unread_ = read<const char *>(static_cast<const char *>(wrapper) + 8);
    return table;
}

void ParameterTable::read_cubin(const char *cubin)
{
    constexpr std::string_view prefix = ".nv.info.";
    const auto file = read<Elf64_Ehdr>(cubin);
    const auto section = [&](size_t index) {
        return read<Elf64_Shdr>(cubin + file.e_shoff + index * file.e_shentsize);
    };
    for (size_t index = 0; index < file.e_shnum; index++) {
        const Elf64_Shdr header = section(index);
        const std::string_view name = cubin + section(file.e_shstrndx).sh_offset + header.sh_name;
        if (name.rfind(prefix, 0) == 0) {
            const char *records = cubin + header.sh_offset;
            kernels_[std::string(name.substr(prefix.size()))] =
                read_records(records, records + header.sh_size);
        }
    }
}

// Takes the cubin for the GPU that is most like the simulated one.
void ParameterTable::read_fat_binary(const char *binary, int64_t capability)
{
    const auto header = read<FatBinary>(binary);
    if (header.magic != fat_binary_magic) {
        return;
    }
    const auto distance = [&](const char *at) {
        return std::abs(read<Member>(at).capability - capability);
    };
    const char *best = nullptr;
    const char *end = binary + header.header_bytes + header.bytes;
    for (const char *at = binary + header.header_bytes; at < end;) {
        const auto member = read<Member>(at);
        if (member.kind == cubin_kind && (best == nullptr || distance(at) < distance(best))) {
            best = at;
        }
        at += member.header_bytes + member.bytes;
    }
    if (const std::vector<char> cubin = best != nullptr ? unpack(best) : std::vector<char>();
        !cubin.empty()) {
        read_cubin(cubin.data());
    }
}

const std::vector<Parameter> *ParameterTable::find(const char *kernel, int64_t capability)
{
    if (unread_ != nullptr) {
        read_fat_binary(std::exchange(unread_, nullptr), capability);
    }
    const auto found = kernels_.find(kernel);
    return found != kernels_.end() ? &found->second : nullptr;
}

} // namespace sim
