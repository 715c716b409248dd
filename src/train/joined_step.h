#pragma once

// The step that `train_step`, `train_step_in_parts` and our own loops share.

#include <vector>

#include "autotrainer/train/step.h"

namespace autotrainer {

struct JoinOptions {
  bool weighs_ranks = true;
  bool accumulates = false;  ///< If so, a step of one part is weighed as well, as it may be empty.
  bool ends_in_a_repeat = false;  ///< Whether another rank counts the last part already.
  /// Parameters that the optimizer trains beside the model's, and that no reducer averages.
  std::vector<at::Tensor> outside = {};
};

at::Tensor joined_step(const Model& model, const Loss& loss, std::span<const Batch> parts,
                       const Optimizer& optimizer, const StepOptions& options,
                       const JoinOptions& joining);

}  // namespace autotrainer
