#pragma once

#include <memory>

#include "autotrainer/recipe/recipe.h"
#include "autotrainer/train/model.h"
#include "autotrainer/train/optimizer.h"

namespace autotrainer {

/// Owns the optimizer that a recipe calls for.
class RecipeOptimizer {
 public:
  RecipeOptimizer(const Model& model, const Recipe& recipe);

  /// Fused where it can be.
  Optimizer handle() const;

 private:
  std::shared_ptr<torch::optim::Optimizer> optimizer_;
};

}  // namespace autotrainer
