#pragma once

// Kernels for an ungrouped fp32 2-D convolution on the CPU with at most 16 output pixels. On so
// small a feature map, oneDNN spends most of its time reordering weights, and most taps see only
// padding. Here it is one matrix product over the whole batch, of the taps that touch the image.

#include <ATen/core/Tensor.h>

#include <array>
#include <tuple>

#include "kernels/attempt.h"

namespace autotrainer {

/// The arguments of `at::convolution` that are not tensors.
struct ConvGeometry {
  at::IntArrayRef stride;
  at::IntArrayRef padding;
  at::IntArrayRef dilation;
  bool transposed = false;
  at::IntArrayRef output_padding;
  std::int64_t groups = 1;
};

/// The gradients of the input, the weight and the bias.
using ConvGradients = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

/// Returns the convolution of plain CPU tensors. The bias may be undefined.
Attempt<at::Tensor> small_conv(const at::Tensor& input, const at::Tensor& weight,
                               const at::Tensor& bias, const ConvGeometry& geometry);

/// Returns the gradients that are wanted, and leaves the others undefined.
Attempt<ConvGradients> small_conv_backward(const at::Tensor& grad_output, const at::Tensor& input,
                                           const at::Tensor& weight, const ConvGeometry& geometry,
                                           std::array<bool, 3> wanted);

}  // namespace autotrainer
