// Keeps the techniques' hooks for C++ models and optimizers, and applies those that settings name.

#include "speed/step_hooks.h"

#include <map>

#include "speed/kernel_registry.h"

namespace autotrainer {
namespace {

std::map<std::string, StepHooks>& hooks_by_key() {
  static std::map<std::string, StepHooks> hooks;
  return hooks;
}

std::vector<const StepHooks*> hooks_in(const Settings& settings) {
  std::vector<const StepHooks*> active;
  for (const auto* technique : techniques()) {
    if (settings.has(technique->key) && hooks_by_key().contains(technique->key)) {
      active.push_back(&hooks_by_key().at(technique->key));
    }
  }
  return active;
}

}  // namespace

UseCount& register_technique(Technique technique, StepHooks hooks) {
  hooks_by_key().emplace(technique.key, std::move(hooks));
  return register_technique(std::move(technique));
}

ForwardPass faster_forward(ForwardPass plain, const ModelTarget& model, const Settings& settings) {
  if (const auto kernels = kernels_for(settings, !model.falls_back); !kernels.empty()) {
    plain = [kernels, inner = std::move(plain)](const at::Tensor& input) {
      const KernelScope scope(kernels);
      return inner(input);
    };
  }
  for (const auto* hooks : hooks_in(settings)) {
    if (hooks->wrap_forward) {
      plain = hooks->wrap_forward(std::move(plain), model);
    }
  }
  return plain;
}

OptimizerStep faster_step(const torch::optim::Optimizer& optimizer, const Settings& settings) {
  for (const auto* hooks : hooks_in(settings)) {
    if (hooks->replace_step) {
      return hooks->replace_step(optimizer);
    }
  }
  return {};
}

}  // namespace autotrainer
