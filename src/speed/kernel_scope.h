#pragma once

// Decides which of our kernels may serve an operator call. A prepared model's forward pass runs in
// a scope, and the autograd nodes that are made there carry the scope into the backward pass.

#include <cstdint>

#pragma GCC visibility push(default)
namespace autotrainer {

/// Some of the techniques that replace operators. `kernels_for` makes one from settings.
struct KernelSet {
  std::uint64_t bits = 0;  ///< One bit for each technique.
  bool is_quiet = false;   ///< In a trial, a call that goes back to torch is not named.

  bool empty() const { return bits == 0; }
};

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
