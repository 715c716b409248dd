#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "autotrainer/base/peers.h"
#include "autotrainer/system/job.h"

namespace c10d {
class ProcessGroup;
}  // namespace c10d

namespace autotrainer {

/// Ranks and their collectives, on c10d. Every rank must make the same calls in the same order.
/// Tensors may lie on any device. In a group of one, each call does what is left of it.
class Group {
 public:
  using Handle = c10::intrusive_ptr<c10d::ProcessGroup>;

  Group() = default;
  explicit Group(const Handle& group);

  /// The job's ranks. The first call selects this rank's GPU and waits for the others: NCCL serves
  /// GPUs, and Gloo the CPU.
  static Group world();
  /// Makes a group of the program's own the one that `world` returns.
  static void adopt(const Handle& group);

  int rank() const;
  int size() const;

  void barrier() const;
  /// In place, the sum over the ranks.
  void all_reduce(const at::Tensor& tensor) const;
  /// In place, rank 0's values. Autograd does not see the change.
  void broadcast(const std::vector<at::Tensor>& tensors) const;
  /// A row for each rank's flat `tensor`.
  at::Tensor all_gather(const at::Tensor& tensor) const;
  /// The sum, over the ranks, of the one of `rows` that is this rank's.
  at::Tensor reduce_scatter(const at::Tensor& rows) const;

  Peers peers() const;
  /// Throws in the default group, which has none.
  const Handle& handle() const;

 private:
  c10::Device carrier(const at::Tensor& tensor) const;

  std::shared_ptr<const Handle> group_;
};

/// `detect_job()`, corrected by a group that the program has made itself. Waits for no one.
Job current_job();

inline int rank() { return current_job().rank; }
inline int world_size() { return current_job().world_size; }
inline bool is_main() { return rank() == 0; }
inline void barrier() { Group::world().barrier(); }

}  // namespace autotrainer
