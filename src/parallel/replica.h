#pragma once

// Declares what keeps the ranks' copies of a model alike beside c10d's reducer, in C++ and Python.
// The caller supplies the collectives.

#include <ATen/core/Tensor.h>
#include <sys/types.h>

#include <functional>
#include <map>
#include <set>
#include <vector>

#include "autotrainer/device/layout.h"
#include "plan/drift.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// Sums a tensor over the ranks, in place.
using AllReduce = std::function<void(const at::Tensor&)>;

/// Averages gradients that no reducer was waiting for. A parameter that has no gradient on any rank
/// is left without one.
void average_gradients(const std::vector<at::Tensor>& parameters, int ranks,
                       const AllReduce& all_reduce);

/// One rank's copy of a model. It gives the buffers rank 0's values, and checks the weights.
///
/// The buffers travel in one message whose layout all ranks have agreed on, so a buffer that one
/// rank resizes cannot spoil the others.
class Replica {
 public:
  /// Overwrites a tensor with rank 0's.
  using Broadcast = std::function<void(const at::Tensor&)>;

  /// Takes parameters that are equal on all ranks.
  Replica(const RankLink& link, Broadcast broadcast, NamedTensors parameters);
  Replica(const Replica&) = delete;
  Replica& operator=(const Replica&) = delete;
  ~Replica();

  DriftCheck& check() { return check_; }
  /// Makes these the parameters that are checked.
  void follow(NamedTensors parameters) { parameters_ = std::move(parameters); }

  /// Lays out the message, with the buffers that all ranks have alike. `unread` are those that do
  /// not affect a forward pass, such as the statistics of a batch norm in training mode.
  void agree_on_buffers(const NamedTensors& buffers, const std::vector<at::Tensor>& unread);
  /// Returns whether `share_buffers` has anything to send.
  bool sends_buffers(bool all) const { return (all ? message_.numel() : early_bytes_) > 0; }
  /// Gives every rank rank 0's buffers: all of them, or those that affect a forward pass.
  void share_buffers(const NamedTensors& buffers, bool all);

 private:
  struct Slot {
    std::string name;
    at::Tensor view;
    bool is_early = true;  ///< Whether the buffer is also sent before a forward pass.
  };

  void lay_out(std::vector<Slot> slots);
  void warn_of_own_buffer(const std::string& name);

  RankLink link_;
  Broadcast broadcast_;
  NamedTensors parameters_;
  DriftCheck check_;
  pid_t process_;
  std::map<std::string, Slot> slots_;
  at::Tensor message_;
  std::int64_t early_bytes_ = 0;
  std::set<std::string> named_;  ///< The buffers that a warning has named.
};

}  // namespace autotrainer
#pragma GCC visibility pop
