// Draws torch's dropout mask as bytes, and applies it in both passes.

#include "kernels/dropout.h"

#include <ATen/ATen.h>

#include "kernels/bernoulli.h"
#include "kernels/fused_node.h"
#include "kernels/vector/masking.h"

namespace autotrainer::kernels {
namespace {

using at::Tensor;

/// Returns the factor of the kept values, rounded as torch's division of the mask rounds it.
float kept_scale_of(double chance, at::ScalarType type) {
  const float scale = 1 / static_cast<float>(1 - chance);
  return type == at::kFloat ? scale : static_cast<float>(at::BFloat16(scale));
}

/// `kept` has the same order in memory as `values`.
Tensor scaled_where_kept(const Tensor& values, const Tensor& kept, float scale) {
  auto out = new_elementwise_result(values);
  const auto* bytes = kept.const_data_ptr<std::uint8_t>();
  if (values.scalar_type() == at::kFloat) {
    scale_kept(floats_of(values), bytes, values.numel(), scale, floats_in(out));
  } else {
    scale_kept(static_cast<const Bf16Bits*>(values.const_data_ptr()), bytes, values.numel(), scale,
               static_cast<Bf16Bits*>(out.mutable_data_ptr()));
  }
  return out;
}

std::optional<Tensors> dropout_backward(const FusedCall& call, const Tensors& grads,
                                        const Wanted& /*wanted*/) {
  const auto& grad = grads[0];
  const auto& kept = call.kept[0];
  if (is_first_derivative(grad) && grad.strides() == kept.strides()) {
    return Tensors{scaled_where_kept(grad, kept, static_cast<float>(call.numbers[0]))};
  }
  return Tensors{grad * kept.to(grad.scalar_type()).mul_(call.numbers[0])};
}

constexpr FusedOperator kDropout{.backward = dropout_backward, .is_differentiable = true};

}  // namespace

Attempt<Tensor> dropout(const Tensor& input, double chance, bool training) {
  if (!training || !is_proper_chance(chance) || input.numel() == 0 ||
      !input.is_non_overlapping_and_dense()) {
    return Declined{};
  }
  if (input.scalar_type() != at::kFloat && input.scalar_type() != at::kBFloat16) {
    return Declined{"an operand is in neither fp32 nor bf16"};
  }
  if (!bernoulli_matches_torch()) {
    return Declined{kOtherMasks};
  }
  const auto kept =
      draw_kept({input.numel()}, 1 - chance).as_strided(input.sizes(), input.strides());
  const float scale = kept_scale_of(chance, input.scalar_type());
  return with_node(kDropout, {scaled_where_kept(input, kept, scale)},
                   {.inputs = {input}, .kept = {kept}, .numbers = {scale}})[0];
}

}  // namespace autotrainer::kernels
