#pragma once

#include <map>
#include <memory>
#include <string>

#include "autotrainer/recipe/recipe.h"
#include "autotrainer/train/model.h"
#include "autotrainer/train/optimizer.h"

namespace autotrainer {

using TensorsByName = std::map<std::string, at::Tensor>;

/// Owns the optimizer that a recipe calls for.
class RecipeOptimizer {
 public:
  RecipeOptimizer(const Model& model, const Recipe& recipe);

  /// Fused where it can be.
  Optimizer handle() const;
  void set_lr(double lr) const;

  /// Its state, under "optimizer/<parameter>/<member>".
  void save(TensorsByName& tensors) const;
  void load(const TensorsByName& tensors) const;

 private:
  NamedTensors parameters_;
  OptimizerKind kind_;
  std::shared_ptr<torch::optim::Optimizer> optimizer_;
};

}  // namespace autotrainer
