#pragma once

// How a technique changes one C++ model's forward pass or one optimizer's update. The result lives
// in the handle that `prepare` returns, so dropping the handle removes the technique.

#include <ATen/core/Tensor.h>

#include <functional>

#include "autotrainer/device/layout.h"
#include "plan/technique.h"

namespace torch::optim {
class Optimizer;
}  // namespace torch::optim

namespace autotrainer {

using ForwardPass = std::function<at::Tensor(const at::Tensor&)>;
using OptimizerStep = std::function<void(torch::optim::Optimizer&)>;

/// The model that a technique is applied to.
struct ModelTarget {
  std::function<NamedTensors()> parameters;
  std::function<std::vector<at::Tensor>()> buffers;
  bool falls_back = true;  ///< It is false in a trial, where a technique that fails must throw.
};

struct StepHooks {
  /// Returns the forward pass to run in the place of `inner`.
  std::function<ForwardPass(ForwardPass inner, const ModelTarget&)> wrap_forward = {};
  /// Returns the update to run in the place of the optimizer's own. Throws if it cannot serve.
  std::function<OptimizerStep(const torch::optim::Optimizer&)> replace_step = {};
};

UseCount& register_technique(Technique technique, StepHooks hooks);

/// Returns `plain` inside every technique that `settings` has: the kernels innermost, and then
/// the others in the order of the search.
ForwardPass faster_forward(ForwardPass plain, const ModelTarget& model, const Settings& settings);

/// Returns the update that `settings` call for; an empty one stands for the optimizer's own.
OptimizerStep faster_step(const torch::optim::Optimizer& optimizer, const Settings& settings);

}  // namespace autotrainer
