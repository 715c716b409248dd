#pragma once

// The handle through which C++ programs give us an optimizer.

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "autotrainer/device/scaler.h"

#pragma GCC visibility push(default)
namespace torch::optim {
class Optimizer;
class OptimizerParamGroup;
}  // namespace torch::optim

namespace autotrainer {

class Parallel;

/// A handle on the program's own optimizer, which must outlive it. Groups, options and state stay
/// in that optimizer, so schedulers and torch::save keep working on it.
class Optimizer {
 public:
  Optimizer(torch::optim::Optimizer& optimizer) : optimizer_(&optimizer) {}

  /// Makes the optimizer's own update; if it is fused, in one kernel for many parameters.
  void step() const;
  void zero_grad() const;
  /// Scales the gradients down to a joint length of `max_norm`, also when they are sharded, where
  /// torch's own function sees only one rank's part. Returns the length that they had.
  at::Tensor clip_grad_norm(double max_norm) const;

  std::vector<torch::optim::OptimizerParamGroup>& param_groups() const;
  std::vector<at::Tensor> parameters() const;
  torch::optim::Optimizer& get() const { return *optimizer_; }
  operator torch::optim::Optimizer&() const { return *optimizer_; }

  /// Returns why it cannot be fused; nothing for SGD, Adam and AdamW on dense fp32 or fp64.
  std::string fusion_obstacle() const;
  bool is_fused() const { return faster_step_ && !is_live_; }

  Optimizer fused_if_possible() const;
  /// Returns the same optimizer under `settings`. For fp16 it gets a scaler.
  Optimizer with(const Settings& settings) const;
  /// Returns the same optimizer, for a model that is trained on several ranks in this way.
  Optimizer with(std::shared_ptr<Parallel> parallel) const;
  const std::shared_ptr<Parallel>& parallel() const { return parallel_; }
  /// Turns a figure about this rank's part of sharded gradients into the sum for all parts.
  void sum_over_shards(const at::Tensor& figure) const;
  /// Returns the scaler that `train_step` uses when it is given none. Only fp16 enables it.
  GradScaler& scaler() const { return *scaler_; }

 private:
  friend class LiveTuning;

  torch::optim::Optimizer* optimizer_;
  std::function<void(torch::optim::Optimizer&)> faster_step_;  ///< Empty for the optimizer's own.
  bool is_live_ = false;  ///< Whether that step is the tuner's, which chooses one each time.
  std::shared_ptr<Parallel> parallel_;
  std::shared_ptr<GradScaler> scaler_ =
      std::make_shared<GradScaler>(ScalerOptions{.enabled = false});
};

}  // namespace autotrainer
#pragma GCC visibility pop
