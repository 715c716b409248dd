#pragma once

// Kernels for fp32 convolutions in one or two dimensions: ungrouped, transposed or depthwise.

#include <array>
#include <cstdint>

#include "kernels/operands.h"

namespace autotrainer::kernels {

/// The two kinds of convolution that the user can switch on apart.
enum class ConvKind : std::uint8_t {
  small,  ///< It is ungrouped, 2-D and not transposed, and has at most 16 output pixels.
  other,
};

/// The arguments of `at::convolution` that are not tensors.
struct ConvGeometry {
  at::IntArrayRef stride;
  at::IntArrayRef padding;
  at::IntArrayRef dilation;
  bool transposed = false;
  at::IntArrayRef output_padding;
  Index groups = 1;
};

/// Returns a convolution of this kind. The bias may be undefined.
Attempt<at::Tensor> convolution(ConvKind kind, const at::Tensor& input, const at::Tensor& weight,
                                const at::Tensor& bias, const ConvGeometry& geometry);

/// Returns the gradients that are wanted, and leaves the others undefined.
Attempt<Gradients> convolution_backward(ConvKind kind, const at::Tensor& grad_output,
                                        const at::Tensor& input, const at::Tensor& weight,
                                        const ConvGeometry& geometry, std::array<bool, 3> wanted);

}  // namespace autotrainer::kernels
