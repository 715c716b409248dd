#pragma once

// Reads from a loss's autograd graph what it averages or adds up. That works for any loss function,
// in either language, and for the loss that a model computes itself.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#pragma GCC visibility push(default)
namespace autotrainer {

/// One of the reductions over a batch that a loss is a weighted sum of.
struct LossTerm {
  enum class Kind : std::uint8_t {
    counted,  ///< A mean over targets that were counted, such as those that are not ignored.
    mean,     ///< A mean over all the elements of a tensor.
    sum,
    penalty,  ///< A function of parameters alone.
    unknown,
  };

  Kind kind;
  double count = 0;          ///< What a mean was divided by.
  bool is_quotient = false;  ///< Whether it is a sum, whose divisor is only taken for a count.
  std::optional<double> factor = {};  ///< What it was multiplied by, if anything.
  /// Whether it reduces one row of a tensor, and is then averaged with other terms.
  bool is_of_one_row = false;
};

/// Returns the terms of a loss, before its backward pass.
std::vector<LossTerm> terms_of(const at::Tensor& loss);

/// Returns the loss times a factor. A factor of 0 gives gradients of zero even for a mean over no
/// targets, which is NaN.
at::Tensor weighted(const at::Tensor& loss, double factor);

/// Returns a warning if the loss has a gradient for tensors other than `known`, and else nothing.
std::string check_trained(const at::Tensor& loss, const std::vector<at::Tensor>& known);

}  // namespace autotrainer
#pragma GCC visibility pop
