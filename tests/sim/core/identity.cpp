#include "identity.h"

#include <algorithm>
#include <cstdio>

namespace sim
{

namespace
{

struct FixedAttribute {
    CUdevice_attribute which;
    int value;
};

// Any other attribute is 0.
constexpr FixedAttribute fixed_attributes[] = {
    {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 1024},
    {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X, 1024},
    {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y, 1024},
    {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z, 64},
    {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X, INT32_MAX},
    {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y, 65535},
    {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z, 65535},
    {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK, 48 * 1024},
    {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 163 * 1024},
    {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, 164 * 1024},
    {CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY, 64 * 1024},
    {CU_DEVICE_ATTRIBUTE_WARP_SIZE, 32},
    {CU_DEVICE_ATTRIBUTE_MAX_PITCH, INT32_MAX},
    {CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK, 65536},
    {CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR, 65536},
    {CU_DEVICE_ATTRIBUTE_CLOCK_RATE, 1000000},
    {CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, 1000000},
    {CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, 1024},
    {CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 4 * 1024 * 1024},
    {CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT, 512},
    {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 8},
    {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, 2048},
    {CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR, 32},
    {CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY, 1},
    {CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED, 1},
    {CU_DEVICE_ATTRIBUTE_CONCURRENT_KERNELS, 1},
    {CU_DEVICE_ATTRIBUTE_ECC_ENABLED, 1},
    {CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING, 1},
    {CU_DEVICE_ATTRIBUTE_STREAM_PRIORITIES_SUPPORTED, 1},
    {CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH, 1},
};

int physical_index(const Device &device)
{
    return static_cast<int>(&device - state.devices.data());
}

} // namespace

int installed_devices()
{
    return static_cast<int>(std::clamp<int64_t>(state.settings.devices, 0, max_devices));
}

CUuuid uuid(const Device &device)
{
    CUuuid id;
    int next = 0xc0 + physical_index(device);
    for (char &byte : id.bytes) {
        byte = static_cast<char>(next);
        next += 0x25;
    }
    return id;
}

std::string uuid_text(const Device &device)
{
    constexpr const char *digits = "0123456789abcdef";
    std::string text = "GPU";
    int position = 0;
    for (const char byte : uuid(device).bytes) {
        if (position == 0 || (position >= 4 && position <= 10 && position % 2 == 0)) {
            text += '-';
        }
        text += digits[static_cast<unsigned char>(byte) / 16];
        text += digits[static_cast<unsigned char>(byte) % 16];
        position++;
    }
    return text;
}

int pci_bus(const Device &device)
{
    return 0x1a + physical_index(device);
}

std::string pci_bus_id(const Device &device)
{
    std::array<char, 32> text{};
    (void)snprintf(text.data(), text.size(), "0000:%02X:00.0", pci_bus(device));
    return text.data();
}

CUresult attribute(const Device &device, int which, int *value)
{
    if (value == nullptr || which <= 0 || which >= CU_DEVICE_ATTRIBUTE_MAX) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    *value = 0;
    if (which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) {
        *value = static_cast<int>(state.settings.capability / 10);
    } else if (which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) {
        *value = static_cast<int>(state.settings.capability % 10);
    } else if (which == CU_DEVICE_ATTRIBUTE_PCI_BUS_ID) {
        *value = pci_bus(device);
    } else if (which == CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS) {
        *value = static_cast<int>(state.settings.pageable_access);
    }
    for (const FixedAttribute &fixed : fixed_attributes) {
        if (fixed.which == which) {
            *value = fixed.value;
        }
    }
    return CUDA_SUCCESS;
}

CUresult copy_text(const std::string &text, char *buffer, int64_t size)
{
    if (buffer == nullptr || size <= 0) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    buffer[text.copy(buffer, size - 1)] = '\0';
    return CUDA_SUCCESS;
}

} // namespace sim
