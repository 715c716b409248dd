// Switches torch's thread-local autocast on and off for C++ programs.

#include "autotrainer/device/autocast.h"

#include <ATen/autocast_mode.h>

#include "search/prepare_record.h"

namespace autotrainer {

Precision prepared_precision() { return prepare_record().step_precision; }

void set_prepared_precision(Precision precision) { record_step_precision(precision); }

at::Tensor widened(const at::Tensor& tensor) {
  return at::isReducedFloatingType(tensor.scalar_type()) ? tensor.to(at::kFloat) : tensor;
}

AutocastGuard::AutocastGuard(Precision precision, c10::DeviceType device)
    : active_(precision != Precision::fp32), device_(device) {
  if (!active_) {
    return;
  }
  was_enabled_ = at::autocast::is_autocast_enabled(device);
  previous_type_ = at::autocast::get_autocast_dtype(device);
  at::autocast::set_autocast_enabled(device, true);
  at::autocast::set_autocast_dtype(device,
                                   precision == Precision::bf16 ? at::kBFloat16 : at::kHalf);
  at::autocast::increment_nesting();
}

AutocastGuard::~AutocastGuard() {
  if (!active_) {
    return;
  }
  if (at::autocast::decrement_nesting() == 0) {
    at::autocast::clear_cache();  // It holds casts of weights that the next step changes.
  }
  at::autocast::set_autocast_enabled(device_, was_enabled_);
  at::autocast::set_autocast_dtype(device_, previous_type_);
}

}  // namespace autotrainer
