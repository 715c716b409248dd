#pragma once

// The guard of the fused optimizer kernels. They walk raw memory and check next to nothing, so
// anything that the plain update would refuse, convert or broadcast must stay away from them.

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include <string_view>

#pragma GCC visibility push(default)
namespace autotrainer {

/// Checks all the tensors of one optimizer step.
class UpdateGuard {
 public:
  /// Checks a parameter with its gradient and those of its state that have one value per element.
  void add(const at::Tensor& parameter, const at::Tensor& gradient, at::TensorList state);
  /// Checks the tensor in which a Python optimizer counts a parameter's steps.
  void add_step_count(const at::Tensor& count);

  /// Returns why the plain update must take this step, or an empty string.
  std::string_view obstacle();

 private:
  std::string_view obstacle_;
  c10::SmallVector<const void*, 64> addresses_;
};

/// Returns the gradient, or a copy of it if its elements lie in another order than the parameter's.
at::Tensor in_layout_of(const at::Tensor& parameter, const at::Tensor& gradient);

/// Tells autograd that a tensor has changed, which the fused kernels omit. A backward pass that
/// needs the old values then raises, as it does after the plain update.
void mark_changed(const at::Tensor& tensor);

}  // namespace autotrainer
#pragma GCC visibility pop
