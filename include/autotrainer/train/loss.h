#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace autotrainer {

using Loss = std::function<at::Tensor(const at::Tensor& output, const at::Tensor& target)>;

/// Cross-entropy for integer targets, with the classes in the second or the last dimension; mean
/// squared error for floating targets, or for one output a target; without targets, the mean.
at::Tensor default_loss(const at::Tensor& output, const at::Tensor& target);

/// `output` with a row for each of the integer `labels` and a column for each class; undefined if
/// it cannot be read so.
at::Tensor class_scores(const at::Tensor& output, const at::Tensor& labels);

}  // namespace autotrainer
