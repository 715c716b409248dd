// Infers whether a task needs cross-entropy, binary cross-entropy, mean squared error or Huber
// loss, and computes that loss.

#include "autotrainer/train/objective.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/function.h>

#include <array>

#include "autotrainer/train/loss.h"
#include "base/errors.h"

namespace autotrainer {
namespace {

constexpr std::array<std::string_view, 4> kNames = {"cross_entropy", "bce", "mse", "huber"};
constexpr std::int64_t kNoTarget = -100;

bool holds_for_all(const at::Tensor& truths) { return truths.all().item<bool>(); }

/// Returns whether the output's last operator is a sigmoid or a softmax. The values cannot tell,
/// since an untrained model's logits may lie between 0 and 1 too.
bool gives_probabilities(const at::Tensor& output) {
  constexpr std::array kReshapes = {"View", "Squeeze", "Unsqueeze", "Reshape", "ToCopy", "Clone"};
  auto node = output.grad_fn();
  while (node && node->num_outputs() == 1 && std::ranges::any_of(kReshapes, [&](auto name) {
           return node->name().starts_with(name);
         })) {
    node = node->next_edge(0).function;
  }
  return node && (node->name().starts_with("Sigmoid") || node->name().starts_with("Softmax"));
}

Objective of_regression(const at::Tensor& targets) {
  constexpr double kSigmasInMad = 1.4826;
  constexpr double kOutlier = 5;
  constexpr double kMany = 0.03;
  // This threshold is 95% as efficient as least squares on normal errors.
  constexpr double kHubersChoice = 1.345;
  const auto gaps = (targets - std::get<0>(targets.nanmedian(0))).abs();
  const auto sigmas = std::get<0>(gaps.nanmedian(0)) * kSigmasInMad;
  const auto share =
      ((gaps > kOutlier * sigmas) & (sigmas > 0)).to(at::kDouble).mean().item<double>();
  if (share < kMany) {
    return {.kind = LossKind::mse, .reason = "the targets are quantities, with few outliers"};
  }
  return {.kind = LossKind::huber,
          .delta = kHubersChoice * sigmas.max().item<double>(),
          .reason = c10::str("the targets are quantities, and ", std::lround(100 * share),
                             "% of them are outliers")};
}

/// Infers the loss for a model with one output for each target. `targets` has a row for each
/// sample.
Objective of_matching(const at::Tensor& targets, bool probabilities) {
  const auto known = targets.index({targets.isfinite().all(1)});
  const bool several = targets.size(1) > 1;
  const bool in_unit = holds_for_all((known >= 0) & (known <= 1));
  const bool binary = holds_for_all((known == 0) | (known == 1));
  if (several && in_unit && holds_for_all((known.sum(1) - 1).abs() < 1e-4) &&
      (binary || !probabilities)) {
    return {.kind = LossKind::cross_entropy,
            .reason = "each target is a distribution over classes"};
  }
  if (binary) {
    return {.kind = LossKind::bce,
            .reason = several ? "multi-label: several outputs, each with a target of 0 or 1"
                              : "binary: one output, and targets of 0 and 1"};
  }
  return of_regression(targets);
}

Objective of_classes(const at::Tensor& output, const at::Tensor& target,
                     const at::Tensor& targets) {
  const auto known = targets.index({targets.isfinite() & (targets != kNoTarget)});
  const auto scores = class_scores(output, target.to(at::kLong));
  require(
      scores.defined() && holds_for_all(known == known.round()),
      c10::str("No loss can be inferred for outputs of shape ", output.sizes(), " and ",
               target.scalar_type(), " targets of shape ", target.sizes(),
               ". Give the model an output for each target or for each class, or pass the loss."));
  const auto odd = known.index({(known < 0) | (known >= scores.size(1))});
  if (odd.numel() > 0) {
    require(false, c10::str("A target is ", odd[0].item<double>(), ", and the model scores ",
                            scores.size(1), " classes. Number them from 0, or add outputs."));
  }
  return {.reason =
              c10::str("multi-class: whole-number targets, and ", scores.size(1), " outputs")};
}

at::Tensor cross_entropy(const Objective& objective, const at::Tensor& output,
                         const at::Tensor& target) {
  const auto logits = objective.probabilities ? output.clamp_min(1e-12).log() : output;
  const bool soft = output.numel() == target.numel();
  const auto truth =
      soft ? target.reshape(output.sizes()).to(output.scalar_type()) : target.to(at::kLong);
  const auto scores = soft ? logits : class_scores(logits, truth);
  if (!scores.defined()) {
    return default_loss(output, truth);  // This call throws the error that names the shapes.
  }
  return at::cross_entropy_loss(scores, soft ? truth : truth.reshape(-1), {}, at::Reduction::Mean,
                                kNoTarget, objective.label_smoothing);
}

}  // namespace

LossKind parse_loss(std::string_view name) {
  return static_cast<LossKind>(choose("loss", name, kNames));
}

std::string_view name_of(LossKind kind) { return kNames.at(static_cast<std::size_t>(kind)); }

at::Tensor Objective::operator()(const at::Tensor& output, const at::Tensor& target) const {
  const auto wide = output.to(at::promote_types(output.scalar_type(), at::kFloat));
  if (kind == LossKind::cross_entropy) {
    return cross_entropy(*this, wide, target);
  }
  if (output.numel() != target.numel()) {
    require(false,
            c10::str(name_of(kind), " needs an output for each target, and their shapes are ",
                     output.sizes(), " and ", target.sizes(), ". Choose another loss."));
  }
  auto truth = target.reshape(output.sizes()).to(wide.scalar_type());
  if (kind != LossKind::bce) {
    return kind == LossKind::mse ? at::mse_loss(wide, truth)
                                 : at::huber_loss(wide, truth, at::Reduction::Mean, delta);
  }
  truth = label_smoothing > 0 ? (truth * (1 - label_smoothing)) + (label_smoothing / 2) : truth;
  // This avoids binary_cross_entropy, which fails on a NaN with an assertion that names no cause.
  return at::binary_cross_entropy_with_logits(probabilities ? wide.logit(1e-7) : wide, truth);
}

Objective infer_objective(const at::Tensor& output, const at::Tensor& target,
                          const at::Tensor& targets, std::optional<LossKind> named) {
  require(target.defined() && target.numel() > 0,
          "The batches have no targets, so no loss can be inferred. Yield (input, target), or pass "
          "a loss function.");
  const bool matching = output.numel() == target.numel();
  const bool probabilities = gives_probabilities(output);
  const auto values = targets.detach().to(at::kCPU, at::kDouble);
  const auto width =
      target.dim() > 1 && values.numel() % target[0].numel() == 0 ? target[0].numel() : 1;
  require(named != LossKind::cross_entropy || !matching || width > 1,
          "cross_entropy needs an output for each class, and there is one in all. Use bce.");
  Objective objective;
  if (matching) {
    objective = of_matching(values.reshape({-1, width}), probabilities);
  } else if (named.value_or(LossKind::cross_entropy) == LossKind::cross_entropy) {
    objective = of_classes(output, target, values);
  }
  if (named) {
    objective.delta = objective.kind == *named ? objective.delta : 1;
    objective.kind = *named;
    objective.reason = "it was asked for";
  }
  objective.probabilities = probabilities && objective.classifies();
  objective.reason += objective.probabilities ? "; the model gives probabilities" : "";
  objective(output.detach(), at::zeros_like(target));
  return objective;
}

}  // namespace autotrainer
