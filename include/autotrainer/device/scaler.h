#pragma once

// Declares the gradient scaler for fp16 training in C++.

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "autotrainer/device/autocast.h"

#pragma GCC visibility push(default)
namespace torch::optim {
class Optimizer;
}  // namespace torch::optim

namespace autotrainer {

struct ScalerOptions {
  bool enabled = prepared_precision() == Precision::fp16;
  double init_scale = 65536;
  double growth_factor = 2;
  double backoff_factor = 0.5;
  std::int64_t growth_interval = 2000;
  /// If false, the scale is fixed, and a step that overflows is only skipped.
  bool dynamic = true;
};

/// Scales the loss so that small fp16 gradients do not flush to zero, as torch.amp.GradScaler
/// does. A disabled scaler changes nothing. One scaler serves one optimizer.
class GradScaler {
 public:
  explicit GradScaler(const ScalerOptions& options = {});

  bool is_enabled() const { return options_.enabled; }
  double get_scale() const;

  /// Returns the scale and the count of good steps since it changed, on the scale's device.
  at::Tensor state() const;
  void load_state(const at::Tensor& state, c10::Device device);

  at::Tensor scale(const at::Tensor& loss);

  /// Divides the gradients by the scale, once between updates. Call it before clipping.
  void unscale(torch::optim::Optimizer& optimizer);

  /// Steps the optimizer unless a gradient overflowed. Returns whether it did.
  template <typename Optimizer>
  bool step(Optimizer& optimizer) {
    if (is_enabled()) {
      unscale(optimizer);
      if constexpr (requires { optimizer.sum_over_shards(found_inf_); }) {
        optimizer.sum_over_shards(found_inf_);  // An overflow may lie in only one rank's shard.
      }
      if (overflowed()) {
        return false;
      }
    }
    optimizer.step();
    return true;
  }

  /// Lowers the scale after an overflow, and raises it after a run of good steps.
  void update();

 private:
  bool overflowed() const;

  ScalerOptions options_;
  at::Tensor scale_;
  at::Tensor good_steps_;
  at::Tensor found_inf_;  ///< The overflow flag, defined from `unscale` until `update`.
};

}  // namespace autotrainer
#pragma GCC visibility pop
