// Finds the device to train on, and waits for it or frees its cache, through torch's own hooks.

#include "device/accelerator.h"

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>

namespace autotrainer {

int usable_gpus() { return at::detail::getCUDAHooks().deviceCount(); }

Machine usable_machine() {
  auto machine = detect();
  machine.gpus.resize(usable_gpus(), Gpu{.name = "unknown to NVML"});
  return machine;
}

c10::Device training_device(const NamedTensors& parameters, const Job& job) {
  for (const auto& [name, parameter] : parameters) {
    // A script's `to("cuda")` before prepare has put every rank's model on the first GPU.
    const bool by_default = job.world_size > 1 && parameter.device() == c10::Device(c10::kCUDA, 0);
    if (!parameter.is_cpu() && !by_default) {
      return parameter.device();
    }
  }
  return usable_gpus() > 0 ? c10::Device(c10::kCUDA, at::accelerator::getDeviceIndex()) : c10::kCPU;
}

bool must_move(const std::vector<at::Tensor>& tensors, c10::Device device) {
  return !tensors.empty() && tensors[0].device() != device &&
         std::ranges::all_of(tensors,
                             [&](auto& each) { return each.device() == tensors[0].device(); });
}

void synchronize(c10::Device device) {
  if (at::accelerator::isAccelerator(device.type())) {
    at::accelerator::synchronizeDevice(device.index());
  }
}

void release_cached_memory(c10::Device device) {
  if (device.is_cuda()) {
    at::accelerator::emptyCache();
  }
}

std::string fusion_obstacle(const std::vector<at::Tensor>& parameters) {
  for (const auto& parameter : parameters) {
    // The kernels take half types too, but round them otherwise than the plain optimizers.
    if (parameter.scalar_type() != at::kFloat && parameter.scalar_type() != at::kDouble) {
      return "a parameter is neither fp32 nor fp64";
    }
    if (parameter.layout() != at::kStrided || !parameter.is_non_overlapping_and_dense()) {
      return "a parameter is not dense in memory";
    }
  }
  return {};
}

}  // namespace autotrainer
