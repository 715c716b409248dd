// `autotune` and `quick_optimize` for C++ programs, and the step that they return.

#include "autotrainer/train/autotune.h"

#include "speed/process_settings.h"
#include "train/graphed_step.h"
#include "train/setup.h"

namespace autotrainer {
namespace {

void name_frozen_values(const Settings& settings, const Log& log) {
  if (settings.cuda_graph) {
    log.warn(c10::str(
        "the CUDA graph freezes host-side values in the forward pass and the loss. A change shows "
        "within ",
        GraphedStep::kLongestGap,
        " steps, if it lasts; pass .allow_cudagraphs = false if yours change"));
  }
}

}  // namespace

Tuned::Tuned(const Model& model, Loss loss, const Optimizer& optimizer, Report report)
    : report_(std::move(report)),
      model_(model.with(config())),
      loss_(std::move(loss)),
      optimizer_(optimizer.with(config())) {
  apply_backend(config());
  if (config().cuda_graph) {
    if (scaler().is_enabled()) {
      throw std::runtime_error("A CUDA graph cannot hold fp16's loss scaler, which the host runs.");
    }
    graphed_ = std::make_shared<GraphedStep>(
        model_, loss_, optimizer_, [device = model_.device()] { return make_cuda_graph(device); });
  }
}

at::Tensor Tuned::step(const Batch& batch) const {
  return graphed_ ? (*graphed_)(batch)
                  : train_step(model_, loss_, batch, optimizer_, {.autocast = false});
}

Tuned autotune(const Model& model, const Batch& example, const Optimizer& optimizer,
               const AutotuneOptions& options) {
  Setup setup(model, optimizer,
              {.amp = options.amp,
               .autotune = true,
               .owns_step = true,
               .allow_cudagraphs = options.allow_cudagraphs},
              options.verbose);
  announce(setup.plan(), setup.log());
  auto report = setup.search(options.loss, example, nullptr,
                             {.budget = options.budget, .cache = options.cache});
  name_frozen_values(report.config, setup.log());
  setup.spread(report.config);
  return {setup.model(), options.loss, setup.optimizer(), std::move(report)};
}

Tuned quick_optimize(const Model& model, const Optimizer& optimizer, const Loss& loss) {
  Setup setup(model, optimizer, {.owns_step = true}, /*verbose=*/true);
  const auto plan = setup.plan();
  announce(plan, setup.log());
  name_frozen_values(plan.settings, setup.log());
  setup.spread(plan.settings);
  return {setup.model(), loss, setup.optimizer(), {.config = plan.settings}};
}

}  // namespace autotrainer
