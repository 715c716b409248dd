#pragma once

// Declares the group of a job's ranks, its collective operations, and this process's rank.

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "autotrainer/base/peers.h"
#include "autotrainer/system/job.h"

#pragma GCC visibility push(default)
namespace c10d {
class ProcessGroup;
}  // namespace c10d

namespace autotrainer {

/// A group of ranks and its collectives, on c10d. Every rank must make the same calls in the same
/// order. Tensors may lie on any device. In a group of one, each call works without communication.
class Group {
 public:
  using Handle = c10::intrusive_ptr<c10d::ProcessGroup>;

  Group() = default;
  explicit Group(const Handle& group);

  /// Returns the group of all the job's ranks. The first call selects this rank's GPU and waits for
  /// the others. NCCL serves GPUs, and Gloo the CPU.
  static Group world();
  /// Makes `world` return a process group that the program has created itself.
  static void adopt(const Handle& group);

  int rank() const;
  int size() const;

  void barrier() const;
  /// Replaces the tensor with its sum over the ranks.
  void all_reduce(const at::Tensor& tensor) const;
  /// Overwrites the tensors with rank 0's values. Autograd does not see the change.
  void broadcast(const std::vector<at::Tensor>& tensors) const;
  /// Returns a matrix whose rows are the ranks' flattened tensors.
  at::Tensor all_gather(const at::Tensor& tensor) const;
  /// Returns the sum, over the ranks, of the row of `rows` whose index is this rank.
  at::Tensor reduce_scatter(const at::Tensor& rows) const;

  Peers peers() const;
  /// Returns the c10d process group. Throws for a default-constructed Group, which has none.
  const Handle& handle() const;

 private:
  c10::Device sending_device(const at::Tensor& tensor) const;

  std::shared_ptr<const Handle> group_;
};

/// Returns `detect_job()`, corrected by any group that the program has made itself. It does not
/// wait for other ranks.
Job current_job();

inline int rank() { return current_job().rank; }
inline int world_size() { return current_job().world_size; }
inline bool is_main() { return rank() == 0; }
inline void barrier() { Group::world().barrier(); }

}  // namespace autotrainer
#pragma GCC visibility pop
