// The technique "fused_optimizer": SGD, Adam and AdamW update on ATen's fused kernels, with the
// state that they already have. Python has a file of the same name for its own optimizers.

#include <torch/optim/optimizer.h>

#include "autotrainer/base/log.h"
#include "base/errors.h"
#include "speed/fused_update.h"
#include "speed/step_hooks.h"

namespace autotrainer::fused_optimizer_technique {
namespace {

OptimizerStep replace_step(const torch::optim::Optimizer& given) {
  const auto obstacle = FusedUpdate::obstacle_to(given);
  require(obstacle.empty(), "The optimizer cannot be fused: " + obstacle + ".");
  return [&count = uses_of("fused_optimizer")](torch::optim::Optimizer& optimizer) {
    if (const auto reason = FusedUpdate::obstacle_to_step(optimizer); !reason.empty()) {
      if (const auto message = note_fallback("fused_optimizer", reason); !message.empty()) {
        Log().warn(message);
      }
      optimizer.step();
      return;
    }
    FusedUpdate update(optimizer);
    update.tick();
    update.launch();
    ++count;
  };
}

// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
[[maybe_unused]] const auto& registered = register_technique(
    {
        .key = "fused_optimizer",
        .summary = "Updates the parameters of SGD, Adam and AdamW in one kernel.",
        .serves = Serves::optimizer,
        .exactness = Exactness::rounding,
        .guard = "Each parameter, gradient and state is dense fp32 or fp64 in memory of its own, "
                 "and all three agree in shape, type and device.",
        .order = 40,
    },
    {.replace_step = replace_step});

}  // namespace
}  // namespace autotrainer::fused_optimizer_technique
