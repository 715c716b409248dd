// The technique "fast_activation": the activations that need an exponential call our kernels.

#include <ATen/core/Tensor.h>
#include <ATen/ops/gelu_backward_ops.h>
#include <ATen/ops/gelu_ops.h>
#include <ATen/ops/sigmoid_ops.h>
#include <ATen/ops/silu_backward_ops.h>
#include <ATen/ops/silu_ops.h>
#include <ATen/ops/tanh_ops.h>

#include "kernels/activations.h"
#include "speed/replace_operator.h"

namespace autotrainer::fast_activation_technique {
namespace {

using kernels::Activation;

template <Activation kActivation>
Attempt<at::Tensor> activated(const at::Tensor& input) {
  return kernels::activated(kActivation, input);
}

template <Activation kActivation>
Attempt<at::Tensor&> activated_in_place(at::Tensor& values) {
  return kernels::activated_in_place(kActivation, values);
}

// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
[[maybe_unused]] const auto& registered = register_kernels(
    {
        .key = "fast_activation",
        .summary = "Computes tanh, the sigmoid, SiLU and GELU with our own vector code.",
        .serves = Serves::operators,
        .exactness = Exactness::rounding,
        .guard = "Its operands are dense fp32 values.",
        .order = 38,
        .offer =
            [](const SearchContext& context) {
              return offer_kernels("fast_activation", context, true);
            },
    },
    {replace_operator<at::_ops::tanh>(activated<Activation::tanh>),
     replace_operator<at::_ops::sigmoid>(activated<Activation::sigmoid>),
     replace_operator<at::_ops::silu>(activated<Activation::silu>),
     replace_operator<at::_ops::tanh_>(activated_in_place<Activation::tanh>),
     replace_operator<at::_ops::sigmoid_>(activated_in_place<Activation::sigmoid>),
     replace_operator<at::_ops::silu_>(activated_in_place<Activation::silu>),
     replace_operator<at::_ops::silu_backward>(kernels::silu_backward),
     replace_operator<at::_ops::gelu>(kernels::gelu),
     replace_operator<at::_ops::gelu_backward>(kernels::gelu_backward)});

}  // namespace
}  // namespace autotrainer::fast_activation_technique
