// Checks the operands of attention, and lays its results out as torch's two paths do.

#include "kernels/attentions.h"

#include <ATen/ATen.h>
#include <ATen/ExpandUtils.h>

#include <cmath>

#include "kernels/bernoulli.h"
#include "kernels/fused_node.h"
#include "kernels/vector/attention.h"

namespace autotrainer::kernels {
namespace {

using at::Tensor;

Heads<const float> heads_of(const Tensor& tensor) {
  return {.data = floats_of(tensor),
          .batch_stride = tensor.stride(0),
          .head_stride = tensor.stride(1),
          .row_stride = tensor.stride(2)};
}

Heads<float> heads_in(const Tensor& tensor) {
  return {.data = floats_in(tensor),
          .batch_stride = tensor.stride(0),
          .head_stride = tensor.stride(1),
          .row_stride = tensor.stride(2)};
}

bool has_dense_rows(const Tensor& tensor) { return tensor.stride(-1) == 1 || tensor.size(-1) == 1; }
Tensor with_dense_rows(const Tensor& tensor) {
  return has_dense_rows(tensor) ? tensor : tensor.contiguous();
}

/// The tensors of one call, of which the mask may be undefined.
struct AttentionOperands {
  Tensor query;
  Tensor key;
  Tensor value;
  Tensor mask;

  std::vector<Index> sizes_with(Index features) const {
    return {query.size(0), query.size(1), query.size(2), features};
  }

  bool fit() const {
    if (!has_values(query, 4) || !has_values(key, 4) || !has_values(value, 4)) {
      return false;
    }
    return query.sizes().slice(0, 2) == key.sizes().slice(0, 2) && query.size(3) == key.size(3) &&
           key.sizes().slice(0, 3) == value.sizes().slice(0, 3) &&
           (!mask.defined() || (mask.dim() >= 2 && mask.size(-1) == key.size(2) &&
                                at::is_expandable_to(mask.sizes(), sizes_with(key.size(2)))));
  }

  bool are_dense_fp32() const {
    return are_fp32(query, key, value, mask) && has_dense_rows(query) && has_dense_rows(key) &&
           has_dense_rows(value) && (!mask.defined() || has_dense_rows(mask));
  }

  double scale_or_default(std::optional<double> scale) const {
    return scale.value_or(1 / std::sqrt(static_cast<double>(query.size(3))));
  }

  Attention attention(bool is_causal, double scale) const {
    return {.batch = query.size(0),
            .heads = query.size(1),
            .queries = query.size(2),
            .keys = key.size(2),
            .key_features = key.size(3),
            .value_features = value.size(3),
            .scale = static_cast<float>(scale),
            .is_causal = is_causal,
            .query = heads_of(query),
            .key = heads_of(key),
            .value = heads_of(value),
            .mask = mask.defined() ? heads_of(mask.expand(sizes_with(key.size(2))))
                                   : Heads<const float>()};
  }
};

/// Returns a (batch, head, position, ...) tensor whose heads lie within each position.
Tensor new_by_position(at::IntArrayRef sizes) {
  auto swapped = sizes.vec();
  std::swap(swapped[1], swapped[2]);
  return new_floats(swapped).transpose(1, 2);
}

/// The node of attention with dropout, read from what it has saved.
struct DroppingCall {
  explicit DroppingCall(const FusedCall& call)
      : operands{.query = call.inputs[0],
                 .key = call.inputs[1],
                 .value = call.inputs[2],
                 .mask = call.inputs[3]},
        kept(call.kept[0]),
        log_sums(call.kept[1]),
        kept_scale(1 / (1 - call.numbers[0])),
        is_causal(call.numbers[1] != 0),
        scale(call.numbers[2]) {}

  Attention attention() const {
    auto all = operands.attention(is_causal, scale);
    all.kept = kept.const_data_ptr<std::uint8_t>();
    all.kept_scale = static_cast<float>(kept_scale);
    return all;
  }

  AttentionOperands operands;
  Tensor kept;
  Tensor log_sums;
  double kept_scale;
  bool is_causal;
  double scale;
};

Tensors attention_in_stock(const FusedCall& saved) {
  const DroppingCall call(saved);
  const auto& [query, key, value, mask] = call.operands;
  auto scores = at::matmul(query, key.transpose(2, 3)) * call.scale;
  if (call.is_causal) {
    scores = scores + at::full(scores.sizes().slice(2), -INFINITY, at::kFloat).triu(1);
  }
  const auto weights = at::_safe_softmax(mask.defined() ? scores + mask : scores, -1);
  return {at::matmul(weights * (call.kept.to(at::kFloat) * call.kept_scale), value)};
}

std::optional<Tensors> attention_backward(const FusedCall& saved, const Tensors& grads,
                                          const Wanted& wanted) {
  const DroppingCall call(saved);
  const auto& [query, key, value, mask] = call.operands;
  const auto grad = with_dense_rows(grads[0]);
  Tensors results = {new_floats(query.sizes()), new_floats(key.sizes()), new_floats(value.sizes()),
                     new_floats_if(wanted[3], call.kept.sizes())};
  if (!attend_backward(call.attention(), heads_of(grad), heads_of(call.log_sums),
                       {.query = heads_in(results[0]),
                        .key = heads_in(results[1]),
                        .value = heads_in(results[2]),
                        .scores = wanted[3] ? heads_in(results[3]) : Heads<float>()})) {
    return std::nullopt;
  }
  results[3] = wanted[3] ? results[3].sum_to_size(mask.sizes()) : Tensor();
  return results;
}

constexpr FusedOperator kAttention{.backward = attention_backward, .in_stock = attention_in_stock};

/// Returns a contiguous copy in fp32, in which torch computes attention with dropout too.
Tensor own_fp32_copy(const Tensor& tensor) {
  return tensor.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true, at::MemoryFormat::Contiguous);
}

/// Returns a mask of our own that is added to the scores. Repeated dimensions stay repeated.
Tensor own_added_mask(Tensor mask) {
  for (Index axis = 0; !mask.requires_grad() && axis + 1 < mask.dim(); ++axis) {
    mask = mask.stride(axis) == 0 ? mask.narrow(axis, 0, 1) : mask;
  }
  return mask.scalar_type() == at::kBool
             ? at::full(mask.sizes(), -INFINITY, at::kFloat).masked_fill_(mask, 0)
             : own_fp32_copy(mask);
}

/// Returns whether torch's own path would accept these types, and compute in fp32.
bool have_attention_types(const AttentionOperands& operands) {
  const auto type = operands.query.scalar_type();
  const auto mask_type = operands.mask.defined() ? operands.mask.scalar_type() : type;
  const bool is_widened =
      type == at::kBFloat16 && !at::globalContext().allowFP16BF16ReductionMathSDP();
  return (type == at::kFloat || is_widened) && operands.key.scalar_type() == type &&
         operands.value.scalar_type() == type &&
         (mask_type == type || mask_type == at::kFloat || mask_type == at::kBool);
}

}  // namespace

Attempt<Tensor> attention_with_dropout(const Tensor& query, const Tensor& key, const Tensor& value,
                                       const OptionalTensor& mask, double dropout, bool is_causal,
                                       std::optional<double> scale, bool /*groups_queries*/) {
  const AttentionOperands operands{.query = query, .key = key, .value = value, .mask = given(mask)};
  if (!is_proper_chance(dropout) || !operands.fit() || (is_causal && operands.mask.defined()) ||
      !at::globalContext().userEnabledMathSDP()) {
    return Declined{};
  }
  if (!have_attention_types(operands)) {
    return kNotFp32;
  }
  if (!bernoulli_matches_torch()) {
    return Declined{kOtherMasks};
  }
  const FusedCall saved{
      .inputs = {own_fp32_copy(query), own_fp32_copy(key), own_fp32_copy(value),
                 operands.mask.defined() ? own_added_mask(operands.mask) : Tensor()},
      .kept = {draw_kept(operands.sizes_with(key.size(2)), 1 - dropout),
               new_floats(operands.sizes_with(1))},
      .numbers = {dropout, is_causal ? 1.0 : 0.0, operands.scale_or_default(scale)}};
  const DroppingCall call(saved);
  const auto output = new_floats(operands.sizes_with(value.size(3)));
  // The mask has been drawn, so a call that meets NaN or infinity cannot be declined any more.
  const bool is_done = attend(call.attention(), heads_in(output), heads_in(call.log_sums));
  const auto results = is_done ? with_node(kAttention, {output}, saved) : attention_in_stock(saved);
  return results[0].to(query.scalar_type());
}

Attempt<std::tuple<Tensor, Tensor>> flash_attention(const Tensor& query, const Tensor& key,
                                                    const Tensor& value, double dropout,
                                                    bool is_causal, const OptionalTensor& mask,
                                                    std::optional<double> scale) {
  const AttentionOperands operands{.query = query, .key = key, .value = value, .mask = given(mask)};
  if (dropout != 0 || !operands.fit() || value.size(3) != key.size(3) ||
      (operands.mask.defined() && operands.mask.dim() == 3)) {
    return Declined{};
  }
  if (!operands.are_dense_fp32()) {
    return are_fp32(query) ? Declined{} : kNotFp32;
  }
  const auto output = at::empty_like(query);
  const auto log_sums = new_by_position(query.sizes().slice(0, 3));
  if (!has_dense_rows(output) ||
      !attend(operands.attention(is_causal, operands.scale_or_default(scale)), heads_in(output),
              heads_in(log_sums))) {
    return kNotFinite;
  }
  return std::tuple(output, log_sums);
}

Attempt<Gradients> flash_attention_backward(const Tensor& grad_output, const Tensor& query,
                                            const Tensor& key, const Tensor& value,
                                            const Tensor& /*output*/, const Tensor& log_sums,
                                            double dropout, bool is_causal,
                                            const OptionalTensor& mask,
                                            std::optional<double> scale) {
  const AttentionOperands operands{.query = query, .key = key, .value = value, .mask = given(mask)};
  if (dropout != 0 || !operands.fit() || value.size(3) != key.size(3) ||
      (operands.mask.defined() && operands.mask.dim() == 3) || !grad_output.defined() ||
      grad_output.sizes() != query.sizes() || log_sums.sizes() != query.sizes().slice(0, 3)) {
    return Declined{};
  }
  if (!operands.are_dense_fp32() || !are_fp32(grad_output, log_sums)) {
    return are_fp32(query) ? Declined{} : kNotFp32;
  }
  // torch's gradient then rests on a logarithm that has lost its digits, and ours would not.
  constexpr float kLargestLogSum = 1e4F;
  if (log_sums.abs().max().item<float>() > kLargestLogSum) {
    return Declined{"huge numbers mask all keys of a query"};
  }
  const auto grad = with_dense_rows(grad_output);
  const auto grad_query = new_by_position(query.sizes());
  const auto grad_key = new_by_position(key.sizes());
  const auto grad_value = new_by_position(value.sizes());
  if (!attend_backward(operands.attention(is_causal, operands.scale_or_default(scale)),
                       heads_of(grad), heads_of(log_sums),
                       {.query = heads_in(grad_query),
                        .key = heads_in(grad_key),
                        .value = heads_in(grad_value)})) {
    return kNotFinite;
  }
  return Gradients{grad_query, grad_key, grad_value};
}

}  // namespace autotrainer::kernels
