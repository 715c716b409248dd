#pragma once

// Kernels for the fp32 activations that need an exponential, which take their operators' arguments.

#include <string_view>

#include "kernels/operands.h"
#include "kernels/vector/activation.h"

namespace autotrainer::kernels {

Attempt<at::Tensor> activated(Activation activation, const at::Tensor& input);
Attempt<at::Tensor&> activated_in_place(Activation activation, at::Tensor& values);

Attempt<at::Tensor> gelu(const at::Tensor& input, std::string_view approximate);
Attempt<at::Tensor> gelu_backward(const at::Tensor& grad_output, const at::Tensor& input,
                                  std::string_view approximate);
Attempt<at::Tensor> silu_backward(const at::Tensor& grad_output, const at::Tensor& input);

}  // namespace autotrainer::kernels
