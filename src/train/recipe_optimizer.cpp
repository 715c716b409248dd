// Makes the optimizer that a recipe names, with no weight decay on norms and biases.

#include "train/recipe_optimizer.h"

#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>

#include <unordered_set>

#include "base/errors.h"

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

}  // namespace

RecipeOptimizer::RecipeOptimizer(const Model& model, const Recipe& recipe) {
  NamedTensors parameters;
  std::unordered_set<const void*> seen;
  std::ranges::copy_if(model.named_parameters(), std::back_inserter(parameters), [&](auto& named) {
    return named.second.requires_grad() && seen.insert(named.second.unsafeGetTensorImpl()).second;
  });
  require(!parameters.empty(),
          "The model has nothing to train. Let a parameter require a gradient.");
  const double decay = recipe.weight_decay;
  if (recipe.optimizer == OptimizerKind::sgd) {
    optimizer_ =
        make<optim::SGD>(parameters, optim::SGDOptions(recipe.lr).momentum(kSgdMomentum), decay);
  } else if (recipe.optimizer == OptimizerKind::adam) {
    optimizer_ = make<optim::Adam>(parameters, optim::AdamOptions(recipe.lr), decay);
  } else {
    optimizer_ = make<optim::AdamW>(parameters, optim::AdamWOptions(recipe.lr), decay);
  }
}

Optimizer RecipeOptimizer::handle() const { return Optimizer(*optimizer_).fused_if_possible(); }

}  // namespace autotrainer
