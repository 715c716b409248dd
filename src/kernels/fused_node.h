#pragma once

// Gives the results of a kernel one autograd node, where torch would make a node for each of many
// small operators.

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

namespace autotrainer::kernels {

using Tensors = std::vector<at::Tensor>;
using Wanted = std::vector<bool>;

/// What a node knows of the call that made it.
struct FusedCall {
  /// The operands, some of which may be undefined. Autograd raises an error if a saved one changes
  /// before the backward pass, so each must be a copy unless torch's own operator saves it too.
  Tensors inputs;
  Tensors kept = {};  ///< Tensors of the kernel's own.
  std::vector<double> numbers = {};
};

struct FusedOperator {
  /// Returns a gradient for each input that is wanted, or no value to leave that to `in_stock`.
  std::optional<Tensors> (*backward)(const FusedCall& call, const Tensors& grads,
                                     const Wanted& wanted) = nullptr;
  /// Computes the same results with torch's operators, through which a second derivative goes.
  Tensors (*in_stock)(const FusedCall& call) = nullptr;
  /// Whether `backward` takes any gradient and is differentiable itself. The inputs are then not
  /// saved, and `in_stock` is not needed.
  bool is_differentiable = false;
};

/// Returns the outputs, with a node if any input needs a gradient.
Tensors with_node(const FusedOperator& fused, Tensors outputs, const FusedCall& call);

/// Returns whether a CPU tensor is just its memory, sizes and strides. Any other layout, a lazy
/// negation or conjugation, a zero tensor, names or a subclass would each add a dispatch key.
bool is_plain_tensor(const at::Tensor& tensor);

/// Returns whether autograd would ask nothing of a kernel that is given this gradient but values.
bool is_first_derivative(const at::Tensor& grad);

}  // namespace autotrainer::kernels
