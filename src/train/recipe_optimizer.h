#pragma once

// The optimizer of a trial, or of the training that follows a search.

#include <memory>

#include "autotrainer/recipe/recipe.h"
#include "autotrainer/train/model.h"
#include "autotrainer/train/optimizer.h"

namespace autotrainer {

/// Owns the optimizer that a recipe calls for.
class RecipeOptimizer {
 public:
  RecipeOptimizer(const Model& model, const Recipe& recipe);

  /// Returns a handle to the optimizer, which uses fused kernels where it can.
  Optimizer handle() const;

 private:
  std::shared_ptr<torch::optim::Optimizer> optimizer_;
};

}  // namespace autotrainer
