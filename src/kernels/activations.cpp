// Checks the operands of an activation, and hands their memory to our vector code.

#include "kernels/activations.h"

namespace autotrainer::kernels {
namespace {

std::optional<Declined> elementwise_obstacle(const at::Tensor& input) {
  if (input.numel() == 0 || !input.is_floating_point()) {
    return Declined{};
  }
  if (!are_fp32(input)) {
    return kNotFp32;
  }
  // Such a view is common, as a chunk of gates is, and torch's kernel suits it.
  return input.is_non_overlapping_and_dense() ? std::nullopt : std::optional(Declined{});
}

std::optional<Activation> gelu_of(std::string_view approximate) {
  if (approximate == "none") {
    return Activation::gelu;
  }
  return approximate == "tanh" ? std::optional(Activation::gelu_by_tanh) : std::nullopt;
}

/// torch's own GELU gives NaN or infinity for an infinite input, depending on the size.
bool is_defined_for(Activation activation, const at::Tensor& input) {
  return activation != Activation::gelu || is_finite(floats_of(input), input.numel());
}

Attempt<at::Tensor> gradient_of(Activation activation, const at::Tensor& grad_output,
                                const at::Tensor& input) {
  if (grad_output.sizes() != input.sizes() || grad_output.strides() != input.strides()) {
    return Declined{};
  }
  for (const auto* operand : {&input, &grad_output}) {
    if (const auto obstacle = elementwise_obstacle(*operand)) {
      return *obstacle;
    }
  }
  auto grad_input = new_elementwise_result(input);
  activate_backward(activation, floats_of(grad_output), floats_of(input), input.numel(),
                    floats_in(grad_input));
  return grad_input;
}

}  // namespace

Attempt<at::Tensor> activated(Activation activation, const at::Tensor& input) {
  if (const auto obstacle = elementwise_obstacle(input)) {
    return *obstacle;
  }
  auto output = new_elementwise_result(input);
  activate(activation, floats_of(input), input.numel(), floats_in(output));
  return is_defined_for(activation, input) ? Attempt<at::Tensor>(output) : kNotFinite;
}

Attempt<at::Tensor&> activated_in_place(Activation activation, at::Tensor& values) {
  if (const auto obstacle = elementwise_obstacle(values)) {
    return *obstacle;
  }
  float* data = floats_in(values);
  activate(activation, data, values.numel(), data);
  return std::ref(values);
}

Attempt<at::Tensor> gelu(const at::Tensor& input, std::string_view approximate) {
  const auto activation = gelu_of(approximate);
  return activation ? activated(*activation, input) : Declined{};
}

Attempt<at::Tensor> gelu_backward(const at::Tensor& grad_output, const at::Tensor& input,
                                  std::string_view approximate) {
  const auto activation = gelu_of(approximate);
  return activation ? gradient_of(*activation, grad_output, input) : Declined{};
}

Attempt<at::Tensor> silu_backward(const at::Tensor& grad_output, const at::Tensor& input) {
  return gradient_of(Activation::silu, grad_output, input);
}

}  // namespace autotrainer::kernels
