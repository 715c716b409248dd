// Saves and restores tensors and random generators, so that trial steps leave no trace.

#include "speed/snapshot.h"

#include <ATen/ATen.h>
#include <ATen/MemoryOverlap.h>

#include <algorithm>
#include <mutex>
#include <unordered_set>

namespace autotrainer {
namespace {

at::Tensor state_of(at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  return generator.get_state();
}

at::Tensor copy_values(const at::Tensor& tensor) {
  if (tensor.layout() != at::kStrided || tensor.is_inference() ||
      at::has_internal_overlap(tensor) == at::MemOverlap::Yes) {
    return {};
  }
  // The copy lives on the host, since the program's batch may already fill the device.
  return tensor.variable_data().to(at::kCPU, tensor.scalar_type(), /*non_blocking=*/false,
                                   /*copy=*/true);
}

}  // namespace

Snapshot::Snapshot(const std::vector<at::Tensor>& tensors) {
  std::unordered_set<c10::Device> devices = {at::kCPU};
  std::unordered_set<const void*> seen;
  for (const auto& tensor : tensors) {
    if (tensor.defined() && seen.insert(tensor.unsafeGetTensorImpl()).second) {
      entries_.push_back({.tensor = tensor,
                          .memory = tensor.variable_data(),
                          .values = copy_values(tensor),
                          .grad = tensor.is_leaf() ? tensor.grad() : at::Tensor()});
      devices.insert(tensor.is_cuda() ? tensor.device() : at::kCPU);
    }
  }
  for (const auto device : devices) {
    const auto& generator = at::globalContext().defaultGenerator(device);
    generators_.emplace_back(generator, state_of(generator));
  }
}

void Snapshot::set_gradients_aside() const {
  for (const auto& entry : entries_) {
    if (entry.tensor.requires_grad() || entry.grad.defined()) {
      entry.tensor.mutable_grad().reset();
    }
  }
}

void Snapshot::restore() const {
  for (const auto& entry : entries_) {
    if (entry.values.defined()) {
      entry.tensor.set_data(entry.memory);
    }
    if (entry.tensor.requires_grad() || entry.grad.defined()) {
      entry.tensor.mutable_grad() = entry.grad;
    }
  }
  rewind();
}

void Snapshot::rewind() const {
  for (const auto& entry : entries_) {
    if (entry.values.defined()) {
      entry.tensor.variable_data().copy_(entry.values);
    }
  }
  for (auto [generator, state] : generators_) {
    const std::scoped_lock lock(generator.mutex());
    generator.set_state(state);
  }
}

bool Snapshot::drew_random_numbers() const {
  return std::ranges::any_of(
      generators_, [](auto& saved) { return !state_of(saved.first).equal(saved.second); });
}

}  // namespace autotrainer
