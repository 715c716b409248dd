#pragma once

// Kernels for batch, group and layer norm in fp32, which take their operators' arguments.

#include <array>

#include "kernels/operands.h"

namespace autotrainer::kernels {

/// The output, the means, and the inverses of the standard deviations.
using Normalized = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

Attempt<Normalized> batch_norm(const at::Tensor& input, const OptionalTensor& weight,
                               const OptionalTensor& bias, const OptionalTensor& running_mean,
                               const OptionalTensor& running_variance, bool training,
                               double momentum, double epsilon);
Attempt<Gradients> batch_norm_backward(const at::Tensor& grad_output, const at::Tensor& input,
                                       const OptionalTensor& weight,
                                       const OptionalTensor& running_mean,
                                       const OptionalTensor& running_variance,
                                       const OptionalTensor& means, const OptionalTensor& scales,
                                       bool training, double epsilon, std::array<bool, 3> wanted);

Attempt<Normalized> group_norm(const at::Tensor& input, const OptionalTensor& weight,
                               const OptionalTensor& bias, Index images, Index channels,
                               Index pixels, Index groups, double epsilon);
Attempt<Gradients> group_norm_backward(const at::Tensor& grad_output, const at::Tensor& input,
                                       const at::Tensor& means, const at::Tensor& scales,
                                       const OptionalTensor& weight, Index images, Index channels,
                                       Index pixels, Index groups, std::array<bool, 3> wanted);

Attempt<Normalized> layer_norm(const at::Tensor& input, at::IntArrayRef shape,
                               const OptionalTensor& weight, const OptionalTensor& bias,
                               double epsilon);
Attempt<Gradients> layer_norm_backward(const at::Tensor& grad_output, const at::Tensor& input,
                                       at::IntArrayRef shape, const at::Tensor& means,
                                       const at::Tensor& scales, const OptionalTensor& weight,
                                       const OptionalTensor& bias, std::array<bool, 3> wanted);

/// This one runs above autograd, and makes a single node.
Attempt<at::Tensor> rms_norm(const at::Tensor& input, at::IntArrayRef shape,
                             const OptionalTensor& weight, std::optional<double> epsilon);

}  // namespace autotrainer::kernels
