// Chooses a default loss from the shapes and types of a batch's outputs and targets.

#include "autotrainer/train/loss.h"

#include <ATen/ATen.h>

#include <stdexcept>

namespace autotrainer {
namespace {

bool has_classes_in(std::int64_t dim, const at::Tensor& output, at::IntArrayRef target) {
  if (output.dim() != std::ssize(target) + 1 || dim >= output.dim()) {
    return false;
  }
  const auto sizes = output.sizes();
  return sizes.slice(0, dim) == target.slice(0, dim) && sizes.slice(dim + 1) == target.slice(dim);
}

}  // namespace

at::Tensor class_scores(const at::Tensor& output, const at::Tensor& labels) {
  if (labels.is_floating_point() || output.dim() == 0) {
    return {};
  }
  const auto last = output.dim() - 1;
  const bool in_second = has_classes_in(1, output, labels.sizes());
  const bool is_image = output.dim() > 3 && in_second;
  if (!is_image && labels.numel() * output.size(last) == output.numel()) {
    return output.reshape({-1, output.size(last)});
  }
  return in_second ? output.movedim(1, last).reshape({-1, output.size(1)}) : at::Tensor();
}

at::Tensor default_loss(const at::Tensor& output, const at::Tensor& target) {
  if (!target.defined()) {
    return output.mean();
  }
  if (output.numel() == target.numel() && output.numel() > 0) {
    // The target is reshaped, as (N,) against (N, 1) would broadcast to (N, N).
    const auto type = at::promote_types(output.scalar_type(), at::kFloat);
    return at::mse_loss(output.to(type), target.reshape(output.sizes()).to(type));
  }
  if (const auto scores = class_scores(output, target); scores.defined()) {
    return at::cross_entropy_loss(scores, target.to(at::kLong).reshape(-1));
  }
  throw std::invalid_argument(c10::str("No loss can be inferred for outputs of shape ",
                                       output.sizes(), " and ", target.scalar_type(),
                                       " targets of shape ", target.sizes(), ". Pass the loss."));
}

}  // namespace autotrainer
