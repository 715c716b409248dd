// Steps and clips a LibTorch optimizer, with its fused update and its ranks taken into account.

#include "autotrainer/train/optimizer.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>
#include <torch/optim/optimizer.h>

#include "parallel/parallel.h"
#include "speed/fused_update.h"
#include "speed/step_hooks.h"

namespace autotrainer {

void Optimizer::step() const {
  if (parallel_) {
    parallel_->finish_reduction();
  }
  if (faster_step_) {
    faster_step_(*optimizer_);
  } else {
    optimizer_->step();
  }
  if (parallel_) {
    parallel_->after_step();
  }
}

void Optimizer::zero_grad() const { optimizer_->zero_grad(/*set_to_none=*/true); }

at::Tensor Optimizer::clip_grad_norm(double max_norm) const {
  constexpr double kEpsilon = 1e-6;  // As in torch's own function.
  if (parallel_) {
    parallel_->finish_reduction();
  }
  const c10::NoGradGuard no_grad;
  const auto all = parameters();
  auto squares =
      at::zeros({}, at::dtype(at::kDouble).device(all.empty() ? at::kCPU : all[0].device()));
  std::vector<at::Tensor> gradients;
  for (const auto& parameter : all) {
    if (const auto& grad = parameter.grad(); grad.defined()) {
      gradients.push_back(grad);
      squares += grad.norm().to(squares.options()).square();
    }
  }
  sum_over_shards(squares);
  auto norm = squares.sqrt();
  const auto factor = (max_norm / (norm + kEpsilon)).clamp_max(1);
  for (const auto& grad : gradients) {
    grad.mul_(factor.to(grad.device()));
  }
  return norm;
}

void Optimizer::sum_over_shards(const at::Tensor& figure) const {
  if (parallel_ && parallel_->is_sharded()) {
    parallel_->group().all_reduce(figure);
  }
}

std::vector<torch::optim::OptimizerParamGroup>& Optimizer::param_groups() const {
  return optimizer_->param_groups();
}

std::vector<at::Tensor> Optimizer::parameters() const {
  std::vector<at::Tensor> all;
  for (const auto& group : param_groups()) {
    all.insert(all.end(), group.params().begin(), group.params().end());
  }
  return all;
}

std::string Optimizer::fusion_obstacle() const { return FusedUpdate::obstacle_to(*optimizer_); }

Optimizer Optimizer::fused_if_possible() const {
  const bool fuses = fusion_obstacle().empty() && TechniqueFilter::read().allows("fused_optimizer");
  auto changed = *this;
  if (fuses && !is_live_) {
    changed.faster_step_ = faster_step(*optimizer_, {.fused_optimizer = true});
  }
  return changed;
}

Optimizer Optimizer::with(const Settings& settings) const {
  Optimizer changed(*optimizer_);
  changed.parallel_ = parallel_;
  changed.faster_step_ = faster_step(*optimizer_, settings);
  *changed.scaler_ = GradScaler({.enabled = settings.precision == Precision::fp16});
  return changed;
}

Optimizer Optimizer::with(std::shared_ptr<Parallel> parallel) const {
  auto changed = *this;
  changed.parallel_ = std::move(parallel);
  return changed;
}

}  // namespace autotrainer
