#pragma once

// Declares the helpers that data-parallel training needs beside c10d's reducer, in C++ and Python.
// The caller supplies the collectives.

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <vector>

#pragma GCC visibility push(default)
namespace autotrainer {

/// Calls `listener` at the end of each backward pass that has given one of `parameters` a gradient.
/// A nested pass, as in reentrant checkpointing, does not count.
class BackwardWatch {
 public:
  BackwardWatch(const std::vector<at::Tensor>& parameters, std::function<void()> listener);

 private:
  struct State;

  std::shared_ptr<State> state_;
};

/// Sums a tensor over the ranks, in place.
using AllReduce = std::function<void(const at::Tensor&)>;

/// Averages gradients that no reducer was waiting for. A parameter that has no gradient on any rank
/// is left without one.
void average_gradients(const std::vector<at::Tensor>& parameters, int ranks,
                       const AllReduce& all_reduce);

/// Packs a module's buffers into one tensor, so that rank 0's can be sent during the backward pass.
class BufferMessage {
 public:
  /// Packs `buffers`. There must be at least one, and all must be on one device.
  explicit BufferMessage(const std::vector<at::Tensor>& buffers);

  /// Returns the packed bytes, which the caller overwrites with rank 0's.
  const at::Tensor& bytes() const { return bytes_; }
  /// Unpacks the bytes into the buffers, skipping any that the program has written since.
  void deliver() const;

 private:
  /// Each buffer, with its version counter when it was packed.
  std::vector<std::pair<at::Tensor, std::int64_t>> buffers_;
  at::Tensor bytes_;
};

}  // namespace autotrainer
#pragma GCC visibility pop
