#pragma once

// The Learner of C++ models, and the tensors of its checkpoints.

#include <optional>

#include "autotrainer/train/evaluate.h"
#include "autotrainer/train/prepare.h"
#include "autotrainer/train/step.h"
#include "run/hooks.h"
#include "train/joined_step.h"
#include "train/optimizer_state.h"

namespace autotrainer {

/// Returns copies of the parameters and buffers in host memory, each under `prefix` and its name.
TensorsByName weights_of(const Model& model, const std::string& prefix);
void load_weights(const Model& model, const TensorsByName& tensors, const std::string& prefix);

/// Returns the writer of a checkpoint's payload. That holds only tensors, so reading it runs no
/// code.
Checkpoints::Write writer_of(TensorsByName tensors);
TensorsByName read_tensors(const Saved& saved);

struct LearnerOptions {
  Recipe recipe;
  Loss loss;
  std::uint64_t seed;
  std::function<double(const Model&)> score;  ///< Empty without validation data.
  TrainingMonitor* monitor = nullptr;
  bool autocast = false;  ///< Trials run in fp32, whatever an earlier `prepare` chose.
  int batches_per_step = 1;
  bool sets_rate = true;  ///< If false, the optimizer keeps the rate that the program gave it.
  bool keeps_best = true;
  bool saves_optimizer = true;
};

/// Trains a C++ model for the epoch loop. It seeds torch's random generators anew for each step,
/// from the seed, the rank and the position, so a checkpoint needs none of their state.
class ModuleLearner final : public RunLearner {
 public:
  ModuleLearner(Prepared prepared, LearnerOptions learning);

  void begin_epoch(int epoch, std::int64_t skip) override;
  bool step(double lr_factor) override;
  std::vector<double> take_losses() override;
  bool has_finite_weights() override;
  std::optional<double> validate() override;
  void keep_best() override;
  Checkpoints::Write collect(const std::filesystem::path& shards) override;
  std::int64_t batches_per_epoch() override { return parts_.loader.size(); }
  bool resume(const Saved& saved) override;

  const Model& model() const { return parts_.model; }
  const TensorsByName& best() const { return best_; }

 private:
  std::vector<Batch> next_batches();
  bool ends_in_a_repeat() const;
  /// Returns the model's parameters, and then the optimizer's others under their numbers.
  NamedTensors trained_parameters() const;

  Prepared parts_;
  LearnerOptions learning_;
  JoinOptions joining_;
  std::optional<Loader::Epoch> batches_;
  std::uint64_t epoch_seed_ = 0;
  std::int64_t step_ = 0;
  std::vector<at::Tensor> losses_;
  TensorsByName best_;
};

}  // namespace autotrainer
