#include "train/optimizer_state.h"

#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <unordered_set>

namespace autotrainer {
namespace {

namespace optim = torch::optim;

template <typename... Kinds>
bool is_one_of(const optim::Optimizer& optimizer) {
  return ((dynamic_cast<const Kinds*>(&optimizer) != nullptr) || ...);
}

std::vector<at::Tensor*> tensors_of(optim::OptimizerParamState* state) {
  if (auto* adam = dynamic_cast<optim::AdamParamState*>(state)) {
    return {&adam->exp_avg(), &adam->exp_avg_sq(), &adam->max_exp_avg_sq()};
  }
  if (auto* adamw = dynamic_cast<optim::AdamWParamState*>(state)) {
    return {&adamw->exp_avg(), &adamw->exp_avg_sq(), &adamw->max_exp_avg_sq()};
  }
  if (auto* sgd = dynamic_cast<optim::SGDParamState*>(state)) {
    return {&sgd->momentum_buffer()};
  }
  if (auto* rmsprop = dynamic_cast<optim::RMSpropParamState*>(state)) {
    return {&rmsprop->square_avg(), &rmsprop->momentum_buffer(), &rmsprop->grad_avg()};
  }
  if (auto* adagrad = dynamic_cast<optim::AdagradParamState*>(state)) {
    return {&adagrad->sum()};
  }
  return {};
}

}  // namespace

bool is_elementwise(const optim::Optimizer& optimizer) {
  return is_one_of<optim::SGD, optim::Adam, optim::AdamW, optim::RMSprop, optim::Adagrad>(
      optimizer);
}

void for_each_state(const Optimizer& optimizer,
                    const std::function<void(const at::Tensor&, at::Tensor&)>& visit) {
  const auto& states = optimizer.get().state();
  std::unordered_set<const void*> seen;  // LibTorch lists a tied parameter once for each name.
  for (const auto& parameter : optimizer.parameters()) {
    const auto found = states.find(parameter.unsafeGetTensorImpl());
    const bool is_new = found != states.end() && seen.insert(found->first).second;
    for (auto* tensor : tensors_of(is_new ? found->second.get() : nullptr)) {
      visit(parameter, *tensor);
    }
  }
}

}  // namespace autotrainer
