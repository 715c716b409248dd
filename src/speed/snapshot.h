#pragma once

// Saves and restores tensors and random generators, so that trial steps leave no trace.

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <utility>
#include <vector>

#pragma GCC visibility push(default)
namespace autotrainer {

/// A copy of tensors, their gradients and torch's random generators, with which steps are undone.
class Snapshot {
 public:
  explicit Snapshot(const std::vector<at::Tensor>& tensors);

  /// Detaches the gradients, so that steps accumulate into new ones.
  void set_gradients_aside() const;

  /// Puts back values, strides, addresses, autograd's flags, gradients and random generators.
  void restore() const;

  /// Puts back values and random generators, and leaves each tensor at its current address.
  void rewind() const;

  bool drew_random_numbers() const;

 private:
  struct Entry {
    at::Tensor tensor;
    at::Tensor memory;  ///< The tensor's original memory.
    at::Tensor values;  ///< The saved values; undefined if the tensor cannot be written in place.
    at::Tensor grad;
    bool is_leaf;
    bool requires_grad;
  };

  std::vector<Entry> entries_;
  std::vector<std::pair<at::Generator, at::Tensor>> generators_;
};

}  // namespace autotrainer
#pragma GCC visibility pop
