#pragma once

// Kernels for 2-D pooling and upsampling in fp32, which take their operators' arguments.

#include "kernels/operands.h"

namespace autotrainer::kernels {

Attempt<std::tuple<at::Tensor, at::Tensor>> max_pool(const at::Tensor& input,
                                                     at::IntArrayRef kernel, at::IntArrayRef stride,
                                                     at::IntArrayRef padding,
                                                     at::IntArrayRef dilation, bool rounds_up);

Attempt<at::Tensor> average_pool(const at::Tensor& input, at::IntArrayRef kernel,
                                 at::IntArrayRef stride, at::IntArrayRef padding, bool rounds_up,
                                 bool counts_padding, std::optional<Index> divisor);
Attempt<at::Tensor> average_pool_backward(const at::Tensor& grad_output, const at::Tensor& input,
                                          at::IntArrayRef kernel, at::IntArrayRef stride,
                                          at::IntArrayRef padding, bool rounds_up,
                                          bool counts_padding, std::optional<Index> divisor);

Attempt<at::Tensor> adaptive_pool(const at::Tensor& input, at::IntArrayRef output_size);
Attempt<at::Tensor> adaptive_pool_backward(const at::Tensor& grad_output, const at::Tensor& input);

// torch's forward passes of upsampling are as fast as memory allows.
Attempt<at::Tensor> bilinear_backward(const at::Tensor& grad_output, at::IntArrayRef output_size,
                                      at::IntArrayRef input_sizes, bool aligns_corners,
                                      std::optional<double> row_scale,
                                      std::optional<double> column_scale);
Attempt<at::Tensor> nearest_backward(const at::Tensor& grad_output, at::IntArrayRef output_size,
                                     at::IntArrayRef input_sizes, std::optional<double> row_scale,
                                     std::optional<double> column_scale);

}  // namespace autotrainer::kernels
