#pragma once

// Declares the type of a loss function, and the loss that is used when the caller gives none.

#include <ATen/core/Tensor.h>

#include <functional>

#pragma GCC visibility push(default)
namespace autotrainer {

using Loss = std::function<at::Tensor(const at::Tensor& output, const at::Tensor& target)>;

/// Returns the loss that the shapes and types suggest. That is mean squared error if there is one
/// output for each target, and otherwise cross-entropy for integer targets, with the classes in the
/// second or the last dimension. Without targets it is the output's mean. Throws if none fits.
at::Tensor default_loss(const at::Tensor& output, const at::Tensor& target);

/// Returns `output` with a row for each of the integer `labels` and a column for each class, or an
/// undefined tensor if it cannot be read that way.
at::Tensor class_scores(const at::Tensor& output, const at::Tensor& labels);

}  // namespace autotrainer
#pragma GCC visibility pop
