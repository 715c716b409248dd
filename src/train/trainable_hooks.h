#pragma once

// The hooks that every run of a C++ model shares, whether it is a fit or follows a config.

#include "autotrainer/train/monitor.h"
#include "run/hooks.h"
#include "train/trainable.h"

namespace autotrainer {

/// Describes a Trainable to a Run, and checks its data. A subclass makes the learner.
class TrainableHooks : public RunHooks {
 public:
  explicit TrainableHooks(const Trainable& trainable);

  Identity identity() override { return trainable_.identity(); }
  std::string digest_weights() override;
  std::map<std::string, std::string> environment() override;
  void require_finite_data() override { trainable_.require_finite_data(); }

 protected:
  const Trainable& trainable() const { return trainable_; }
  /// Returns the options of a learner whose steps a TrainingMonitor watches.
  LearnerOptions monitored_learning(const Recipe& recipe);

 private:
  const Trainable& trainable_;
  TrainingMonitor monitor_;
};

}  // namespace autotrainer
