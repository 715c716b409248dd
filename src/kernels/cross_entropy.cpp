// Computes the loss with torch's operators, and its gradient in one pass.

#include "kernels/cross_entropy.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include "kernels/fused_node.h"
#include "kernels/vector/activation.h"

namespace autotrainer::kernels {
namespace {

using at::Tensor;

/// Returns the gradient that reaches each row's loss, which is zero for a row that is ignored.
Tensor row_gradients(const Tensor& grad, const Tensor& counts, Index reduction) {
  const auto each = reduction == at::Reduction::Mean ? grad / counts.sum() : grad;
  return at::where(counts, each, 0).unsqueeze(1);
}

std::optional<Tensors> cross_entropy_backward(const FusedCall& call, const Tensors& grads,
                                              const Wanted& /*wanted*/) {
  const auto& log_chances = call.kept[0];
  const auto counts = call.kept[1] != static_cast<Index>(call.numbers[1]);
  const auto targets = (call.kept[1] * counts).unsqueeze(1);
  const auto scales = row_gradients(grads[0], counts, static_cast<Index>(call.numbers[0]));
  if (!is_first_derivative(grads[0])) {
    const auto classes = at::arange(log_chances.size(1), targets.options());
    return Tensors{(log_chances.exp() - (targets == classes).to(at::kFloat)) * scales};
  }
  auto grad_logits = new_floats(log_chances.sizes());
  scale_powers(floats_of(log_chances), log_chances.size(0), log_chances.size(1), floats_of(scales),
               floats_in(grad_logits));
  return Tensors{grad_logits.scatter_add_(1, targets, -scales)};
}

constexpr FusedOperator kCrossEntropy{.backward = cross_entropy_backward,
                                      .is_differentiable = true};

}  // namespace

Attempt<Tensor> cross_entropy(const Tensor& logits, const Tensor& targets,
                              const OptionalTensor& class_weights, Index reduction,
                              Index ignored_class, double smoothing) {
  if (!has_values(logits, 2) || !has_values(targets, 1) || targets.scalar_type() != at::kLong ||
      targets.size(0) != logits.size(0) || given(class_weights).defined() || smoothing != 0 ||
      ignored_class != static_cast<std::int32_t>(ignored_class) || !logits.requires_grad() ||
      !c10::GradMode::is_enabled()) {
    return Declined{};
  }
  if (!are_fp32(logits)) {
    return kNotFp32;
  }
  // These keep their own node, through which a second derivative goes.
  const auto log_chances = at::log_softmax(logits, 1);
  const auto loss = at::nll_loss(log_chances.detach(), targets, {}, reduction, ignored_class);
  return with_node(
      kCrossEntropy, {loss},
      {.inputs = {logits},
       .kept = {log_chances, targets},
       .numbers = {static_cast<double>(reduction), static_cast<double>(ignored_class)}})[0];
}

}  // namespace autotrainer::kernels
