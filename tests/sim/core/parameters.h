// Where each kernel's parameters lie, as its machine code records it.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace sim
{

struct Parameter {
    size_t offset, bytes;
};

class ParameterTable
{
  public:
    // A cubin is read at once, since its owner may free it.
    static ParameterTable of_cubin(const char *cubin);
    // What nvcc's code registers stays in memory, and is unpacked only when it is asked about.
    static ParameterTable of_registered(const void *wrapper);

    // Null if the code does not say.
    const std::vector<Parameter> *find(const char *kernel, int64_t capability);

  private:
    void read_cubin(const char *cubin);
    void read_fat_binary(const char *binary, int64_t capability);

    const char *unread_ = nullptr;
    std::map<std::string, std::vector<Parameter>> kernels_;
};

// Call it before find(), and without the lock, as the loader has a lock of its own.
void load_decompressors();

} // namespace sim
