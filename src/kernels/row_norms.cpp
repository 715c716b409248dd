// Checks the operands of layer norm and RMS norm, and hands their memory to our vector code.

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include <limits>

#include "kernels/fused_node.h"
#include "kernels/norms.h"
#include "kernels/vector/row_norm.h"

namespace autotrainer::kernels {
namespace {

using at::IntArrayRef;
using at::Tensor;

std::optional<Declined> row_obstacle(const Tensor& input, IntArrayRef shape, const Tensor& weight,
                                     const Tensor& bias) {
  const auto fits = [&](const Tensor& numbers) {
    return !numbers.defined() || (numbers.sizes() == shape && numbers.is_contiguous());
  };
  if (shape.empty() || std::ssize(shape) > input.dim() || input.numel() == 0 ||
      input.sizes().slice(input.dim() - shape.size()) != shape || !fits(weight) || !fits(bias) ||
      c10::multiply_integers(shape) == 1) {
    return Declined{};
  }
  return are_fp32(input, weight, bias) ? std::nullopt : std::optional(kNotFp32);
}

/// `input` is contiguous.
RowNorm rows_of(const Tensor& input, Index columns, const Tensor& weight) {
  return {.rows = input.numel() / columns,
          .columns = columns,
          .input = floats_of(input),
          .weight = floats_of(weight)};
}

/// Returns the sizes of one number for each row.
std::vector<Index> sizes_of_moments(const Tensor& input, IntArrayRef shape) {
  auto sizes = input.sizes().vec();
  std::fill(sizes.end() - std::ssize(shape), sizes.end(), 1);
  return sizes;
}

// The node of RMS norm takes the input and the weight, keeps the scales, and knows the number of
// normalized dimensions and epsilon.

Tensors rms_norm_in_stock(const FusedCall& call) {
  const auto& input = call.inputs[0];
  const auto shape = input.sizes().slice(input.dim() - static_cast<Index>(call.numbers[0]));
  const auto squares = input.square().flatten(-std::ssize(shape)).mean(-1);
  const auto normal =
      input * (squares + call.numbers[1]).rsqrt().view(sizes_of_moments(input, shape));
  return {call.inputs[1].defined() ? normal * call.inputs[1] : normal};
}

std::optional<Tensors> rms_norm_backward(const FusedCall& call, const Tensors& grads,
                                         const Wanted& wanted) {
  const auto& input = call.inputs[0];
  const auto& weight = call.inputs[1];
  const auto& scales = call.kept[0];
  const auto grad = grads[0].contiguous();
  Tensors results = {new_floats_if(wanted[0], input.sizes()),
                     wanted[1] ? new_floats(weight.sizes()) : Tensor()};
  normalize_rows_backward(rows_of(input, input.numel() / scales.numel(), weight),
                          {.grad_output = floats_of(grad),
                           .scales = floats_of(scales),
                           .grad_input = floats_in(results[0]),
                           .grad_weight = floats_in(results[1])});
  return results;
}

constexpr FusedOperator kRmsNorm{.backward = rms_norm_backward, .in_stock = rms_norm_in_stock};

}  // namespace

Attempt<Normalized> layer_norm(const Tensor& input, IntArrayRef shape, const OptionalTensor& weight,
                               const OptionalTensor& bias, double epsilon) {
  if (const auto obstacle = row_obstacle(input, shape, given(weight), given(bias))) {
    return *obstacle;
  }
  const auto dense = input.contiguous();
  const auto output = new_floats(input.sizes());
  const auto means = new_floats(sizes_of_moments(input, shape));
  const auto scales = new_floats(means.sizes());
  normalize_rows(rows_of(dense, c10::multiply_integers(shape), given(weight)),
                 {.bias = floats_of(given(bias)),
                  .epsilon = static_cast<float>(epsilon),
                  .output = floats_in(output),
                  .means = floats_in(means),
                  .scales = floats_in(scales)});
  if (!is_finite(floats_of(scales), scales.numel())) {
    return kNotFinite;
  }
  return Normalized{output, means, scales};
}

Attempt<Gradients> layer_norm_backward(const Tensor& grad_output, const Tensor& input,
                                       IntArrayRef shape, const Tensor& means, const Tensor& scales,
                                       const OptionalTensor& weight, const OptionalTensor& bias,
                                       std::array<bool, 3> wanted) {
  if (const auto obstacle = row_obstacle(input, shape, given(weight), given(bias))) {
    return *obstacle;
  }
  const auto dense = input.contiguous();
  const auto norm = rows_of(dense, c10::multiply_integers(shape), given(weight));
  const auto fits = [&](const Tensor& numbers) {
    return numbers.is_contiguous() && numbers.numel() == norm.rows;
  };
  if (grad_output.sizes() != input.sizes() || !are_fp32(grad_output, means, scales) ||
      !fits(means) || !fits(scales) || (wanted[1] && !given(weight).defined()) ||
      (wanted[2] && !given(bias).defined())) {
    return Declined{};
  }
  const auto grad = grad_output.contiguous();
  const auto grad_input = new_floats_if(wanted[0], input.sizes());
  const auto grad_weight = new_floats_if(wanted[1], shape);
  const auto grad_bias = new_floats_if(wanted[2], shape);
  normalize_rows_backward(norm, {.grad_output = floats_of(grad),
                                 .means = floats_of(means),
                                 .scales = floats_of(scales),
                                 .grad_input = floats_in(grad_input),
                                 .grad_weight = floats_in(grad_weight),
                                 .grad_bias = floats_in(grad_bias)});
  return Gradients{grad_input, grad_weight, grad_bias};
}

Attempt<Tensor> rms_norm(const Tensor& input, IntArrayRef shape, const OptionalTensor& weight,
                         std::optional<double> epsilon) {
  if (const auto obstacle = row_obstacle(input, shape, given(weight), {})) {
    return *obstacle;
  }
  if (!input.is_contiguous() || input.suggest_memory_format() != at::MemoryFormat::Contiguous) {
    return Declined{};
  }
  // For the weight's gradient alone torch saves no operand, and so allows them to change.
  const bool trains_weight = c10::GradMode::is_enabled() && weight && weight->requires_grad();
  if (trains_weight && !input.requires_grad()) {
    return Declined{};
  }
  const double added = epsilon.value_or(std::numeric_limits<float>::epsilon());
  const auto norm = rows_of(input, c10::multiply_integers(shape), given(weight));
  const auto output = new_floats(input.sizes());
  const auto scales = new_floats({norm.rows});
  normalize_rows(norm, {.epsilon = static_cast<float>(added),
                        .output = floats_in(output),
                        .scales = floats_in(scales)});
  if (!is_finite(floats_of(scales), norm.rows)) {
    return kNotFinite;
  }
  return with_node(kRmsNorm, {output},
                   {.inputs = {input, given(weight)},
                    .kept = {scales},
                    .numbers = {static_cast<double>(shape.size()), added}})[0];
}

}  // namespace autotrainer::kernels
