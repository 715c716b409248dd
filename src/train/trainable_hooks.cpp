// Describes a C++ model's weights and device for a run's card.

#include "train/trainable_hooks.h"

#include "autotrainer/data/checks.h"
#include "base/text.h"
#include "train/setup.h"

namespace autotrainer {

TrainableHooks::TrainableHooks(const Trainable& trainable)
    : trainable_(trainable), monitor_({}, log_of_rank(rank(), false)) {}

std::string TrainableHooks::digest_weights() {
  std::string values;
  for (const auto& tensor : trainable_.model().state()) {
    values += describe_values(tensor);
  }
  return digest(values);
}

std::map<std::string, std::string> TrainableHooks::environment() {
  return environment_of(gpu_at(trainable_.model().device()));
}

LearnerOptions TrainableHooks::monitored_learning(const Recipe& recipe) {
  auto learning = trainable_.learner_options(recipe);
  learning.monitor = &monitor_;
  return learning;
}

}  // namespace autotrainer
