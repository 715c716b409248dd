#include "autotrainer/train/optimizer.h"

#include <torch/optim/optimizer.h>

#include "autotrainer/base/errors.h"
#include "autotrainer/device/accelerator.h"
#include "train/fused_update.h"

namespace autotrainer {

void Optimizer::step() const {
  if (!fused_) {
    optimizer_->step();
    return;
  }
  FusedUpdate update(*optimizer_);
  update.tick();
  update.launch();
}

void Optimizer::zero_grad() const { optimizer_->zero_grad(/*set_to_none=*/true); }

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

std::string Optimizer::fusion_obstacle() const {
  if (!FusedUpdate::supports(*optimizer_)) {
    return "only SGD, Adam and AdamW have fused kernels";
  }
  return autotrainer::fusion_obstacle(parameters());
}

Optimizer Optimizer::with(const Settings& settings) const {
  if (settings.fused_optimizer) {
    const auto obstacle = fusion_obstacle();
    require(obstacle.empty(), "The optimizer cannot be fused: " + obstacle + ".");
  }
  Optimizer changed(*optimizer_);
  changed.fused_ = settings.fused_optimizer;
  *changed.scaler_ = GradScaler({.enabled = settings.precision == Precision::fp16});
  return changed;
}

}  // namespace autotrainer
