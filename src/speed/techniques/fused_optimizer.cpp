// The technique "fused_optimizer": SGD, Adam and AdamW update on ATen's fused kernels, with the
// state that they already have. Python has a file of the same name for its own optimizers.

#include "base/errors.h"
#include "speed/fused_update.h"
#include "speed/step_hooks.h"

namespace autotrainer::fused_optimizer_technique {
namespace {

OptimizerStep replace_step(const torch::optim::Optimizer& given) {
  const auto obstacle = FusedUpdate::obstacle_to(given);
  require(obstacle.empty(), "The optimizer cannot be fused: " + obstacle + ".");
  return [&count = uses_of("fused_optimizer")](torch::optim::Optimizer& optimizer) {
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
        .guard = "Gradients and state get their parameter's layout before each step.",
        .order = 40,
    },
    {.replace_step = replace_step});

}  // namespace
}  // namespace autotrainer::fused_optimizer_technique
