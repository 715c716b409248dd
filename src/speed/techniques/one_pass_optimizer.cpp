// The technique "one_pass_optimizer": LibTorch's RMSprop and Adagrad update on our kernel, with the
// state that they already have. Python has a file of the same name for its own optimizers.

#include "base/errors.h"
#include "speed/kernel_registry.h"
#include "speed/one_pass_update.h"
#include "speed/step_hooks.h"

namespace autotrainer::one_pass_optimizer_technique {
namespace {

OptimizerStep replace_step(const torch::optim::Optimizer& given) {
  require(has_one_pass_update(given), "Only RMSprop and Adagrad have an update in one pass.");
  return [&count = uses_of("one_pass_optimizer")](torch::optim::Optimizer& optimizer) {
    const auto declined = try_one_pass_update(optimizer);
    if (!declined) {
      ++count;
      return;
    }
    if (!declined->reason.empty()) {
      name_declined_call("one_pass_optimizer", declined->reason);
    }
    optimizer.step();
  };
}

// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
[[maybe_unused]] const auto& registered = register_technique(
    {
        .key = "one_pass_optimizer",
        .summary =
            "Updates the parameters in one pass over memory, on a CPU: for RMSprop, for "
            "C++'s Adagrad, and for Python's Adadelta, Adamax, NAdam, RAdam, ASGD and Rprop.",
        .serves = Serves::optimizer,
        .exactness = Exactness::rounding,
        .guard = "It is that of fused_optimizer, for fp32 alone.",
        .order = 46,
    },
    {.replace_step = replace_step});

}  // namespace
}  // namespace autotrainer::one_pass_optimizer_technique
