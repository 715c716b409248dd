#pragma once

// Kernels for scaled dot-product attention, which take their operators' arguments.

#include "kernels/operands.h"

namespace autotrainer::kernels {

/// Serves attention with dropout, for which torch has no fused kernel on a CPU. It runs above
/// autograd, and draws the mask that torch would.
Attempt<at::Tensor> attention_with_dropout(const at::Tensor& query, const at::Tensor& key,
                                           const at::Tensor& value, const OptionalTensor& mask,
                                           double dropout, bool is_causal,
                                           std::optional<double> scale, bool groups_queries);

// These two stand in for torch's fused kernel, and either can be paired with torch's other pass.
Attempt<std::tuple<at::Tensor, at::Tensor>> flash_attention(
    const at::Tensor& query, const at::Tensor& key, const at::Tensor& value, double dropout,
    bool is_causal, const OptionalTensor& mask, std::optional<double> scale);
Attempt<Gradients> flash_attention_backward(const at::Tensor& grad_output, const at::Tensor& query,
                                            const at::Tensor& key, const at::Tensor& value,
                                            const at::Tensor& output, const at::Tensor& log_sums,
                                            double dropout, bool is_causal,
                                            const OptionalTensor& mask,
                                            std::optional<double> scale);

}  // namespace autotrainer::kernels
