#pragma once

#include "autotrainer/train/fit.h"
#include "autotrainer/train/objective.h"
#include "train/module_learner.h"
#include "train/recipe_optimizer.h"

namespace autotrainer {

/// A model with its data and loss, looked over and ready for any recipe.
class Trainable {
 public:
  Trainable(Model model, const Loader& training, Loader validation, TuneOptions options, Log log);

  const Problem& problem() const { return problem_; }
  Identity identity() const;
  /// With what is known before training: the seed, loss, metric, environment and identity.
  Card card() const;
  double score(const Model& model, const Loader& loader) const;

  FoundRate find_lr(OptimizerKind optimizer, const RangeOptions& range) const;

  Loader training(const Recipe& recipe) const;
  /// For all ranks together. It leaves out a last round that is too short for batch norm.
  Loader training_without_lone_samples(const Recipe& recipe) const;
  LearnerOptions learner_options(const Recipe& recipe) const;
  LoopOptions loop(const Recipe& recipe, const Loader& loader) const;
  /// `run_epochs`, whose NotFinite then names its cause: a row of the data, or the rate.
  Position run(Learner& learner, const LoopOptions& loop, const Position& start, const Peers& peers,
               const Log& log) const;

 private:
  void require_finite_data() const;

  Model model_;
  Loader training_;
  Loader validation_;
  TuneOptions options_;
  Log log_;
  std::optional<Objective> objective_;  ///< Unset with a loss of the program's own.
  Problem problem_;
};

}  // namespace autotrainer
