#pragma once

// Declares the inference of a loss function from a model's outputs and the data's targets.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#pragma GCC visibility push(default)
namespace autotrainer {

enum class LossKind : std::uint8_t { cross_entropy, bce, mse, huber };

LossKind parse_loss(std::string_view name);
std::string_view name_of(LossKind kind);

/// A loss that brings the targets to the outputs' shape and type, so that nothing broadcasts.
struct Objective {
  LossKind kind = LossKind::cross_entropy;
  bool probabilities = false;  ///< Whether the model ends in a sigmoid or a softmax.
  double delta = 1;            ///< The threshold of the Huber loss.
  double label_smoothing = 0;
  std::string reason = {};

  bool classifies() const { return kind == LossKind::cross_entropy || kind == LossKind::bce; }
  at::Tensor operator()(const at::Tensor& output, const at::Tensor& target) const;
};

/// Infers the loss from one batch's `output`, with its autograd history, and its `target`, and from
/// `targets`, a sample of all targets. With `named`, it only checks that this loss fits. Throws if
/// none does.
Objective infer_objective(const at::Tensor& output, const at::Tensor& target,
                          const at::Tensor& targets, std::optional<LossKind> named = {});

}  // namespace autotrainer
#pragma GCC visibility pop
