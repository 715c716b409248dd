#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <utility>
#include <vector>

namespace autotrainer {

/// Tensors, their gradients and torch's random streams, kept so that steps can be undone.
class Snapshot {
 public:
  explicit Snapshot(const std::vector<at::Tensor>& tensors);

  /// Detaches the gradients, so that steps accumulate into new ones.
  void set_gradients_aside() const;

  /// Puts back values, strides, addresses, gradients and random streams.
  void restore() const;

  /// Puts back values and random streams, and leaves each tensor where it now lies.
  void rewind() const;

  bool drew_random_numbers() const;

 private:
  struct Entry {
    at::Tensor tensor;
    at::Tensor memory;  ///< Where it lay.
    at::Tensor values;  ///< Undefined for a tensor that cannot be written in place.
    at::Tensor grad;
  };

  std::vector<Entry> entries_;
  std::vector<std::pair<at::Generator, at::Tensor>> streams_;
};

}  // namespace autotrainer
