#pragma once

// Mixed precision for C++ programs, which LibTorch offers only as low-level switches.

#include <ATen/core/Tensor.h>

#include "autotrainer/plan/settings.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// Returns the precision that `prepare` chose for `train_step`, autocast and the scaler. It is fp32
/// on a CPU.
Precision prepared_precision();
void set_prepared_precision(Precision precision);

/// Returns a bf16 or fp16 tensor as fp32, and any other as it is.
at::Tensor widened(const at::Tensor& tensor);

/// Runs this thread's operators in lower precision while it lives. For fp32 it does nothing.
/// Cover the forward pass and the loss, not `backward`.
class AutocastGuard {
 public:
  explicit AutocastGuard(Precision precision = prepared_precision(),
                         c10::DeviceType device = c10::kCUDA);
  AutocastGuard(const AutocastGuard&) = delete;
  AutocastGuard& operator=(const AutocastGuard&) = delete;
  ~AutocastGuard();

 private:
  bool active_;
  c10::DeviceType device_;
  bool was_enabled_ = false;
  c10::ScalarType previous_type_ = c10::kFloat;
};

}  // namespace autotrainer
#pragma GCC visibility pop
