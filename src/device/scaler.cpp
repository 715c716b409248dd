// Implements loss scaling for fp16: it scales the loss, unscales the gradients, detects overflows
// and adjusts the scale.

#include "autotrainer/device/scaler.h"

#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include <unordered_map>

#include "base/errors.h"

namespace autotrainer {

GradScaler::GradScaler(const ScalerOptions& options) : options_(options) {
  require(options.init_scale > 0 && options.growth_factor > 1 && options.backoff_factor > 0 &&
              options.backoff_factor < 1 && options.growth_interval > 0,
          "GradScaler needs init_scale > 0, growth_factor > 1, 0 < backoff_factor < 1 and "
          "growth_interval > 0.");
}

double GradScaler::get_scale() const {
  if (!is_enabled()) {
    return 1;
  }
  return scale_.defined() ? scale_.item<double>() : options_.init_scale;
}

at::Tensor GradScaler::state() const {
  return scale_.defined() ? at::stack({scale_, good_steps_.to(at::kFloat)})
                          : at::tensor({options_.init_scale, 0.0});
}

void GradScaler::load_state(const at::Tensor& state, c10::Device device) {
  scale_ = state[0].to(device, at::kFloat, false, /*copy=*/true);
  good_steps_ = state[1].to(device, at::kInt);
}

at::Tensor GradScaler::scale(const at::Tensor& loss) {
  if (!is_enabled()) {
    return loss;
  }
  if (!scale_.defined()) {
    scale_ = at::full({}, options_.init_scale, at::dtype(at::kFloat).device(loss.device()));
    good_steps_ = at::zeros({}, scale_.options().dtype(at::kInt));
  }
  return loss * scale_;
}

void GradScaler::unscale(torch::optim::Optimizer& optimizer) {
  if (!is_enabled() || found_inf_.defined()) {
    return;
  }
  require(scale_.defined(), "The loss was not scaled. Call scaler.scale(loss).backward() first.");
  std::unordered_map<c10::Device, std::vector<at::Tensor>> gradients;
  for (const auto& group : optimizer.param_groups()) {
    for (const auto& parameter : group.params()) {
      if (const auto& grad = parameter.grad(); grad.defined()) {
        gradients[grad.device()].push_back(grad.is_sparse() ? grad._values() : grad);
      }
    }
  }
  const at::NoGradGuard no_grad;
  found_inf_ = at::zeros_like(scale_);
  for (const auto& [device, tensors] : gradients) {
    auto found = at::zeros({}, scale_.options().device(device));
    at::_amp_foreach_non_finite_check_and_unscale_(tensors, found, scale_.reciprocal().to(device));
    found_inf_ += found.to(scale_.device());
  }
}

bool GradScaler::overflowed() const { return found_inf_.item<float>() != 0; }

void GradScaler::update() {
  if (!is_enabled()) {
    return;
  }
  require(found_inf_.defined(), "There is nothing to update. Call scaler.step(optimizer) first.");
  if (options_.dynamic) {
    at::_amp_update_scale_(scale_, good_steps_, found_inf_, options_.growth_factor,
                           options_.backoff_factor, options_.growth_interval);
  }
  found_inf_.reset();
}

}  // namespace autotrainer
