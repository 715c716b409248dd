#pragma once

// The guard of the fused optimizer kernels. They walk raw memory and check next to nothing, so
// anything that the plain update would refuse, convert or broadcast must stay away from them.

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include <string_view>
#include <vector>

#include "kernels/vector/update.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// Checks all the tensors of one optimizer step.
class UpdateGuard {
 public:
  /// torch's kernels take fp32 and fp64 on any device, and ours only fp32 on a CPU.
  explicit UpdateGuard(bool is_for_our_kernel = false) : is_for_our_kernel_(is_for_our_kernel) {}

  /// Checks a parameter with its gradient and those of its state that have one value per element.
  void add(const at::Tensor& parameter, const at::Tensor& gradient, at::TensorList state);
  /// Checks a tensor in which a Python optimizer keeps one number, such as a count of steps.
  void add_scalar(const at::Tensor& scalar);

  /// Returns why the plain update must take this step, or an empty string.
  std::string_view obstacle();

 private:
  bool is_for_our_kernel_;
  std::string_view obstacle_;
  c10::SmallVector<const void*, 64> addresses_;
};

/// The parameters of one group for our kernel, once they have passed its guard.
class OnePassGroup {
 public:
  void add(const at::Tensor& parameter, const at::Tensor& gradient, at::TensorList state,
           double step, at::TensorList scalars = {});
  void update(const kernels::RuleOptions& options) const;

 private:
  std::vector<kernels::UpdatedParameter> parameters_;
  std::vector<at::Tensor> gradients_;  ///< Some may be copies.
};

/// Returns the gradient, or a copy of it if its elements lie in another order than the parameter's.
at::Tensor in_layout_of(const at::Tensor& parameter, const at::Tensor& gradient);

/// Tells autograd that a tensor has changed, which the fused kernels omit. A backward pass that
/// needs the old values then raises, as it does after the plain update.
void mark_changed(const at::Tensor& tensor);

}  // namespace autotrainer
#pragma GCC visibility pop
