// What a simulated GPU says about itself.
#pragma once

#include <string>

#include "state.h"

namespace sim
{

constexpr const char *device_name = "Simulated GPU";

int installed_devices();
CUuuid uuid(const Device &device);
std::string uuid_text(const Device &device);
int pci_bus(const Device &device);
std::string pci_bus_id(const Device &device);
CUresult attribute(const Device &device, int which, int *value);
// Copies as much as fits, and always ends it with a null.
CUresult copy_text(const std::string &text, char *buffer, int64_t size);

} // namespace sim
