#pragma once

// What a search and a run need to know of a C++ model, its data and its loss.

#include "autotrainer/train/fit.h"
#include "autotrainer/train/objective.h"
#include "train/module_learner.h"
#include "train/recipe_optimizer.h"

namespace autotrainer {

std::string name_of_metric(Metric metric);

/// A model with its data and loss. Making one infers the loss, and checks samples of the data.
class Trainable {
 public:
  /// `optimized` holds the parameters of the program's own optimizer, if the run has one.
  Trainable(Model model, const Loader& training, Loader validation, TuneOptions options, Log log,
            const std::vector<at::Tensor>& optimized = {});

  const Model& model() const { return model_; }
  const Problem& problem() const { return problem_; }
  Identity identity() const;
  double score(const Model& model, const Loader& loader) const;

  FoundRate find_lr(OptimizerKind optimizer, const RangeOptions& range) const;

  Loader training(const Recipe& recipe) const;
  /// Returns the loader for training on all ranks. It drops a last batch too short for batch norm.
  Loader training_without_lone_samples(const Recipe& recipe) const;
  LearnerOptions learner_options(const Recipe& recipe) const;
  /// Throws an error that names the sample, if the data holds NaN or Inf.
  void require_finite_data() const;

 private:
  void name_untrained(std::vector<at::Tensor> known) const;

  Model model_;
  Loader training_;
  Loader validation_;
  TuneOptions options_;
  Log log_;
  std::optional<Objective> objective_;  ///< Unset with a loss of the program's own.
  Problem problem_;
};

}  // namespace autotrainer
