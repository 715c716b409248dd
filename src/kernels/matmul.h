#pragma once

// Kernels for torch's products of fp32 matrices, which take their operators' arguments.

#include "kernels/operands.h"

namespace autotrainer::kernels {

Attempt<at::Tensor> mm(const at::Tensor& left, const at::Tensor& right);
Attempt<at::Tensor> addmm(const at::Tensor& start, const at::Tensor& left, const at::Tensor& right,
                          const at::Scalar& beta, const at::Scalar& alpha);
Attempt<at::Tensor> bmm(const at::Tensor& left, const at::Tensor& right);

}  // namespace autotrainer::kernels
