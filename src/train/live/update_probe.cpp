// Runs an optimizer's kind of update on a sample of its gradients, to check a faster update.

#include "train/live/update_probe.h"

#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include "speed/probe.h"
#include "speed/step_hooks.h"

namespace autotrainer {
namespace {

using Groups = std::vector<torch::optim::OptimizerParamGroup>;

/// Each copy starts from its own gradient and moves at a high rate. A real step is often so small
/// that a wrong one would hide in the rounding of the weights.
Groups sample_of(const torch::optim::Optimizer& optimizer, NamedTensors& copies) {
  constexpr std::size_t kMostTensors = 8;
  constexpr std::int64_t kMostValues = 1 << 14;
  Groups groups;
  for (const auto& group : optimizer.param_groups()) {
    std::vector<at::Tensor> parameters;
    for (const auto& parameter : group.params()) {
      const auto& gradient = parameter.grad();
      if (gradient.defined() && !gradient.is_sparse() && parameters.size() < kMostTensors) {
        const auto values = gradient.detach().flatten().slice(0, 0, kMostValues);
        auto& copy = parameters.emplace_back(values.clone().requires_grad_());
        copy.mutable_grad() = values.clone();
        copies.emplace_back(c10::str("the update of parameter ", copies.size()), copy);
      }
    }
    groups.emplace_back(parameters, group.options().clone()).options().set_lr(0.5);
  }
  return groups;
}

std::unique_ptr<torch::optim::Optimizer> twin_of(const torch::optim::Optimizer& optimizer,
                                                 const Groups& groups) {
  if (typeid(optimizer) == typeid(torch::optim::SGD)) {
    return std::make_unique<torch::optim::SGD>(groups, torch::optim::SGDOptions(1));
  }
  if (typeid(optimizer) == typeid(torch::optim::Adam)) {
    return std::make_unique<torch::optim::Adam>(groups);
  }
  if (typeid(optimizer) == typeid(torch::optim::RMSprop)) {
    return std::make_unique<torch::optim::RMSprop>(groups);
  }
  if (typeid(optimizer) == typeid(torch::optim::Adagrad)) {
    return std::make_unique<torch::optim::Adagrad>(groups);
  }
  return std::make_unique<torch::optim::AdamW>(groups);
}

}  // namespace

Fingerprint probe_update(const torch::optim::Optimizer& optimizer, const Settings& settings) {
  NamedTensors copies;
  const auto twin = twin_of(optimizer, sample_of(optimizer, copies));
  const auto step = faster_step(*twin, settings);
  for (int turn = 0; turn < 2; ++turn) {
    step ? step(*twin) : void(twin->step());
  }
  return {.values = sketch_values(copies)};
}

}  // namespace autotrainer
