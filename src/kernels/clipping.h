#pragma once

// Kernels for the two passes of `clip_grad_norm_`, which take their operators' arguments.

#include "kernels/operands.h"

namespace autotrainer::kernels {

/// Serves the Euclidean norm of a whole tensor, which torch computes on one thread.
Attempt<at::Tensor> whole_norm(const at::Tensor& values, const at::Scalar& order,
                               at::OptionalIntArrayRef dimensions, bool keeps_dimensions,
                               std::optional<at::ScalarType> type);

/// Serves a multiplication by the number 1, which clipping makes whenever it has nothing to clip.
Attempt<at::Tensor&> multiply_by_one(at::Tensor& values, const at::Tensor& factor);

}  // namespace autotrainer::kernels
