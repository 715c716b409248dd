#include "train/recipe_optimizer.h"

#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>

#include <unordered_set>

#include "autotrainer/base/errors.h"

namespace autotrainer {
namespace {

namespace optim = torch::optim;

template <typename Kind, typename Options>
std::shared_ptr<optim::Optimizer> make(const NamedTensors& parameters, Options options,
                                       double decay) {
  std::vector<optim::OptimizerParamGroup> groups;
  for (const bool decays : {true, false}) {
    std::vector<at::Tensor> members;
    for (const auto& [name, parameter] : parameters) {
      if ((parameter.dim() > 1) == decays) {
        members.push_back(parameter);
      }
    }
    if (!members.empty()) {
      groups.emplace_back(members,
                          std::make_unique<Options>(options.weight_decay(decays ? decay : 0)));
    }
  }
  return std::make_shared<Kind>(std::move(groups), options.weight_decay(0));
}

/// Calls `visit` with a new state of this optimizer's type.
void with_new_state(OptimizerKind kind, const auto& visit) {
  if (kind == OptimizerKind::sgd) {
    visit(std::make_unique<optim::SGDParamState>());
  } else if (kind == OptimizerKind::adam) {
    visit(std::make_unique<optim::AdamParamState>());
  } else {
    visit(std::make_unique<optim::AdamWParamState>());
  }
}

template <typename State>
std::map<std::string, at::Tensor*> moments_of(State& state) {
  if constexpr (std::is_same_v<State, optim::SGDParamState>) {
    return {{"/momentum_buffer", &state.momentum_buffer()}};
  } else {
    return {{"/exp_avg", &state.exp_avg()}, {"/exp_avg_sq", &state.exp_avg_sq()}};
  }
}

}  // namespace

RecipeOptimizer::RecipeOptimizer(const Model& model, const Recipe& recipe)
    : kind_(recipe.optimizer) {
  std::unordered_set<const void*> seen;
  std::ranges::copy_if(model.named_parameters(), std::back_inserter(parameters_), [&](auto& named) {
    return named.second.requires_grad() && seen.insert(named.second.unsafeGetTensorImpl()).second;
  });
  require(!parameters_.empty(),
          "The model has nothing to train. Let a parameter require a gradient.");
  const double decay = recipe.weight_decay;
  if (kind_ == OptimizerKind::sgd) {
    optimizer_ =
        make<optim::SGD>(parameters_, optim::SGDOptions(recipe.lr).momentum(kSgdMomentum), decay);
  } else if (kind_ == OptimizerKind::adam) {
    optimizer_ = make<optim::Adam>(parameters_, optim::AdamOptions(recipe.lr), decay);
  } else {
    optimizer_ = make<optim::AdamW>(parameters_, optim::AdamWOptions(recipe.lr), decay);
  }
}

Optimizer RecipeOptimizer::handle() const { return Optimizer(*optimizer_).fused_if_possible(); }

void RecipeOptimizer::set_lr(double lr) const {
  for (auto& group : optimizer_->param_groups()) {
    group.options().set_lr(lr);
  }
}

void RecipeOptimizer::save(TensorsByName& tensors) const {
  for (const auto& named : parameters_) {
    const auto found = optimizer_->state().find(named.second.unsafeGetTensorImpl());
    if (found == optimizer_->state().end()) {
      continue;
    }
    const auto prefix = "optimizer/" + named.first;
    with_new_state(kind_, [&](const auto& of_type) {
      auto& state = dynamic_cast<decltype(*of_type)>(*found->second);
      for (const auto& [name, moment] : moments_of(state)) {
        tensors[prefix + name] = *moment;
      }
      if constexpr (requires { state.step(); }) {
        tensors[prefix + "/step"] = at::scalar_tensor(state.step(), at::kLong);
      }
    });
  }
}

void RecipeOptimizer::load(const TensorsByName& tensors) const {
  for (const auto& named : parameters_) {
    const auto prefix = "optimizer/" + named.first;
    with_new_state(kind_, [&](auto state) {
      for (const auto& [name, moment] : moments_of(*state)) {
        if (!tensors.contains(prefix + name)) {
          return;
        }
        *moment = at::empty_like(named.second).copy_(tensors.at(prefix + name));
      }
      if constexpr (requires { state->step(); }) {
        state->step(tensors.at(prefix + "/step").template item<std::int64_t>());
      }
      optimizer_->state()[named.second.unsafeGetTensorImpl()] = std::move(state);
    });
  }
}

}  // namespace autotrainer
