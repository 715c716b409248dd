#include "autotrainer/train/loss.h"

#include <ATen/ATen.h>

#include <stdexcept>

namespace autotrainer {
namespace {

bool has_classes_in(std::int64_t dim, const at::Tensor& output, at::IntArrayRef target) {
  if (output.dim() != std::ssize(target) + 1 || dim >= output.dim()) {
    return false;
  }
  auto others = output.sizes().vec();
  others.erase(others.begin() + dim);
  return at::IntArrayRef(others) == target;
}

}  // namespace

at::Tensor default_loss(const at::Tensor& output, const at::Tensor& target) {
  if (!target.defined()) {
    return output.mean();
  }
  if (output.numel() == target.numel() && output.numel() > 0) {
    // Reshaped, as (N,) against (N, 1) would broadcast to (N, N).
    const auto type = at::promote_types(output.scalar_type(), at::kFloat);
    return at::mse_loss(output.to(type), target.reshape(output.sizes()).to(type));
  }
  if (!target.is_floating_point() && output.dim() > 0) {
    const auto labels = target.to(at::kLong);
    const auto last = output.dim() - 1;
    const bool is_image = output.dim() > 3 && has_classes_in(1, output, labels.sizes());
    if (!is_image && labels.numel() * output.size(last) == output.numel()) {
      return at::cross_entropy_loss(output.reshape({-1, output.size(last)}), labels.reshape(-1));
    }
    if (has_classes_in(1, output, labels.sizes())) {
      return at::cross_entropy_loss(output, labels);
    }
  }
  throw std::invalid_argument(c10::str("No loss can be inferred for outputs of shape ",
                                       output.sizes(), " and ", target.scalar_type(),
                                       " targets of shape ", target.sizes(), ". Pass the loss."));
}

}  // namespace autotrainer
