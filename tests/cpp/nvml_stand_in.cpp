// Answers as NVML would on a machine with a T4, a GPU that we may not open, an A100 that has a MIG
// instance, and an H100. NVML_STAND_IN_INIT sets what initialization returns.

#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

namespace {

struct Device {
  const char* name;
  const char* uuid;
  int major;
  int minor;
  unsigned long long gibibytes;
};

constexpr int kInvalidArgument = 2;
constexpr int kNoPermission = 4;
constexpr int kNotFound = 6;

std::array<Device, 4> devices = {
    {{.name = "Tesla T4", .uuid = "GPU-aa11", .major = 7, .minor = 5, .gibibytes = 15},
     {},
     {.name = "NVIDIA A100", .uuid = "GPU-aa22", .major = 8, .minor = 0, .gibibytes = 40},
     {.name = "NVIDIA H100", .uuid = "GPU-bb33", .major = 9, .minor = 0, .gibibytes = 80}}};
Device instance = {.name = "NVIDIA A100 MIG 1g.5gb", .uuid = "MIG-cc44", .gibibytes = 5};

int give(const char* text, char* buffer, unsigned size) {
  std::snprintf(buffer, size, "%s", text);
  return 0;
}

}  // namespace

extern "C" {

int nvmlInit_v2() {
  const char* status = std::getenv("NVML_STAND_IN_INIT");
  return status != nullptr ? std::stoi(status) : 0;
}
int nvmlShutdown() { return 0; }
const char* nvmlErrorString(int /*status*/) { return "Driver/library version mismatch"; }
int nvmlSystemGetDriverVersion(char* buffer, unsigned size) { return give("550.54", buffer, size); }
int nvmlDeviceGetName(Device* device, char* buffer, unsigned size) {
  return give(device->name, buffer, size);
}
int nvmlDeviceGetUUID(Device* device, char* buffer, unsigned size) {
  return give(device->uuid, buffer, size);
}

int nvmlSystemGetCudaDriverVersion(int* version) {
  *version = 12040;
  return 0;
}

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = devices.size();
  return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device** device) {
  *device = &devices.at(index);
  return (*device)->name != nullptr ? 0 : kNoPermission;
}

int nvmlDeviceGetHandleByUUID(const char* uuid, Device** device) {
  *device = &instance;
  return std::strcmp(uuid, instance.uuid) == 0 ? 0 : kNotFound;
}

int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(Device* /*instance*/, Device** parent) {
  *parent = &devices[2];
  return 0;
}

int nvmlDeviceGetMemoryInfo(Device* device, unsigned long long* total_free_used) {
  total_free_used[0] = total_free_used[1] = device->gibibytes << 30U;
  total_free_used[2] = 0;
  return 0;
}

int nvmlDeviceGetCpuAffinity(Device* device, unsigned /*words*/, unsigned long* mask) {
  mask[device->major / 9] = 0b11;  // The H100 is on the second socket, which starts at CPU 64.
  return 0;
}

int nvmlDeviceGetCudaComputeCapability(Device* device, int* major, int* minor) {
  if (device == &instance) {
    return kInvalidArgument;
  }
  *major = device->major;
  *minor = device->minor;
  return 0;
}

}  // extern "C"
