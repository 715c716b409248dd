#pragma once

// Decides which of our kernels may serve an operator call. A prepared model's forward pass runs in
// a scope, and the autograd nodes that are made there carry the scope into the backward pass.

#include <cstdint>

#include "autotrainer/plan/settings.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// Some of the techniques that replace operators. `kernels_for` makes one from settings.
struct KernelSet {
  std::uint64_t bits = 0;   ///< One bit for each technique.
  bool is_quiet = false;    ///< In a trial, a call that goes back to torch is not named.
  std::uint64_t timed = 0;  ///< These run beside torch's kernels, whose results are the ones used.
  const CallChoices* choices = nullptr;  ///< It is null, or lives as long as the process.

  bool empty() const { return (bits | timed) == 0; }
  /// Returns the kernels of both sets.
  KernelSet with(const KernelSet& other) const;
  auto operator<=>(const KernelSet&) const = default;
};

/// Has these kernels serve all threads, also outside any scope. A forked process has none.
void set_kernels_everywhere(KernelSet kernels);

/// Has these kernels run beside torch's wherever they would serve, on all threads.
void time_kernels_in_force(std::uint64_t bits);

/// Adds kernels to those of this thread while it lives. They also serve the backward pass of all
/// that is computed meanwhile, on whichever thread that runs, and what it recomputes.
class KernelScope {
 public:
  explicit KernelScope(KernelSet kernels);
  KernelScope(const KernelScope&) = delete;
  KernelScope& operator=(const KernelScope&) = delete;
  ~KernelScope();

 private:
  KernelSet outer_;
};

/// Returns the kernels for the operator that this thread is running. `has_node` says whether
/// autograd has just made a node for that operator.
KernelSet kernels_in_force(bool has_node);

}  // namespace autotrainer
#pragma GCC visibility pop
