#pragma once

// Finds the autograd node that accumulates a parameter's gradient, and attaches hooks to it.

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include <functional>

namespace autotrainer {

/// Returns the autograd node that adds to a parameter's gradient, or null for a frozen parameter. A
/// parameter gets a new node when its type or device changes.
inline auto gradient_node(const at::Tensor& parameter) {
  return torch::autograd::impl::grad_accumulator(parameter);
}

using GradientNode = decltype(gradient_node({}));

/// Has `work` run after each gradient is added. Returns the key by which the node can drop it.
inline std::uintptr_t after_gradient(const GradientNode& node, std::function<void()> work) {
  return node->add_post_hook(std::make_unique<torch::autograd::utils::LambdaPostHook>(
      [work = std::move(work)](const auto& outputs, const auto& /*inputs*/) {
        work();
        return outputs;
      }));
}

}  // namespace autotrainer
