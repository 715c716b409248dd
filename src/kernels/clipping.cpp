// Computes the norm of a gradient on all threads, and skips scaling it by one.

#include "kernels/clipping.h"

#include <cmath>

namespace autotrainer::kernels {

Attempt<at::Tensor> whole_norm(const at::Tensor& values, const at::Scalar& order,
                               at::OptionalIntArrayRef dimensions, bool keeps_dimensions,
                               std::optional<at::ScalarType> type) {
  if (order.isComplex() || order.toDouble() != 2 || (dimensions && !dimensions->empty()) ||
      keeps_dimensions || type || values.numel() == 0 || !values.is_non_overlapping_and_dense()) {
    return Declined{};
  }
  if (!are_fp32(values)) {
    return kNotFp32;
  }
  const double norm = distance_between(floats_of(values), floats_of(values), values.numel()).norm;
  if (!std::isfinite(static_cast<float>(norm * norm))) {
    return kNotFinite;
  }
  auto result = new_floats({});
  *floats_in(result) = static_cast<float>(norm);
  return result;
}

Attempt<at::Tensor&> multiply_by_one(at::Tensor& values, const at::Tensor& factor) {
  const bool is_idle = factor.dim() == 0 && are_fp32(values, factor) && *floats_of(factor) == 1 &&
                       values.is_non_overlapping_and_dense() && !factor.is_alias_of(values);
  return is_idle ? Attempt<at::Tensor&>(std::ref(values)) : Declined{};
}

}  // namespace autotrainer::kernels
