#pragma once

// What DDP needs beside c10d's reducer, in either language. The collectives are the caller's.

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <vector>

namespace autotrainer {

/// Calls `listener` at the end of each backward pass that has given one of `parameters` a gradient.
/// A pass inside another one, as of reentrant checkpointing, does not count.
class BackwardWatch {
 public:
  BackwardWatch(const std::vector<at::Tensor>& parameters, std::function<void()> listener);

 private:
  struct State;

  std::shared_ptr<State> state_;
};

/// Sums a tensor over the ranks, in place.
using AllReduce = std::function<void(const at::Tensor&)>;

/// Averages gradients that no reducer was waiting for. A parameter that has none on any rank stays
/// without.
void average_gradients(const std::vector<at::Tensor>& parameters, int ranks,
                       const AllReduce& all_reduce);

/// A module's buffers as one message, so that rank 0's can travel while the backward pass runs.
class BufferMessage {
 public:
  /// At least one, all on one device.
  explicit BufferMessage(const std::vector<at::Tensor>& buffers);

  /// To be overwritten with rank 0's.
  const at::Tensor& bytes() const { return bytes_; }
  /// Writes them to the buffers, but not to one that the program has written since.
  void deliver() const;

 private:
  std::vector<std::pair<at::Tensor, std::int64_t>> buffers_;  ///< Each with its version.
  at::Tensor bytes_;
};

}  // namespace autotrainer
