#include "autotrainer/device/upload.h"

#include <ATen/ATen.h>
#include <ATen/DeviceAccelerator.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <unordered_map>

namespace autotrainer {
namespace {

/// Always the same one, as the caching allocator keeps separate memory for each stream.
c10::Stream copy_stream(c10::Device device) {
  thread_local std::unordered_map<c10::Device, c10::Stream> streams;
  if (!streams.contains(device)) {
    const c10::impl::VirtualGuardImpl backend(device.type());
    streams.emplace(device, backend.getStreamFromGlobalPool(device));
  }
  return streams.at(device);
}

}  // namespace

Upload::Upload(std::vector<at::Tensor> tensors, c10::Device device)
    : tensors_(std::move(tensors)), device_(device) {
  // What is on a device already was made on the current stream, and has to stay there.
  const bool aside = device.is_cuda() && std::ranges::all_of(tensors_, &at::Tensor::is_cpu);
  c10::OptionalStreamGuard guard;
  if (aside) {
    at::globalContext().lazyInitDevice(device.type());
    guard.reset_stream(copy_stream(device));
  }
  for (auto& tensor : tensors_) {
    tensor = tensor.to(device, tensor.scalar_type(), /*non_blocking=*/!device.is_cpu());
  }
  if (aside) {
    copied_.emplace(device.type()).record(copy_stream(device));
  }
}

std::vector<at::Tensor> Upload::finish() {
  if (copied_) {
    const auto current = at::accelerator::getCurrentStream(device_.index());
    copied_->block(current);
    for (const auto& tensor : tensors_) {
      tensor.record_stream(current);  // Or the next copy could reuse it while a step reads it.
    }
  }
  return std::move(tensors_);
}

}  // namespace autotrainer
