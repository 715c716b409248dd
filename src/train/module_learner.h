#pragma once

#include <optional>

#include "autotrainer/run/epoch_loop.h"
#include "autotrainer/train/evaluate.h"
#include "autotrainer/train/prepare.h"
#include "autotrainer/train/step.h"
#include "train/optimizer_state.h"

namespace autotrainer {

/// Copies in host memory, under `prefix` and their names.
TensorsByName weights_of(const Model& model, const std::string& prefix);
void load_weights(const Model& model, const TensorsByName& tensors, const std::string& prefix);

/// Tensors alone, so that reading them runs no code.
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
  bool sets_rate = true;  ///< Or the optimizer keeps the program's.
  bool keeps_best = true;
  bool saves_optimizer = true;
};

/// torch's generators are seeded anew for each step, from the seed, the rank and the position. So a
/// checkpoint needs none of their state.
class ModuleLearner final : public Learner {
 public:
  ModuleLearner(Prepared prepared, LearnerOptions learning);

  void begin_epoch(int epoch, std::int64_t skip) override;
  bool step(double lr_factor) override;
  std::vector<double> take_losses() override;
  bool has_finite_weights() override;
  std::optional<double> validate() override;
  void keep_best() override;
  Checkpoints::Write collect(const std::filesystem::path& shards) override;

  void resume(const TensorsByName& tensors);
  const TensorsByName& best() const { return best_; }

 private:
  std::vector<Batch> next_batches();

  Prepared parts_;
  LearnerOptions learning_;
  std::optional<Loader::Epoch> batches_;
  std::uint64_t epoch_seed_ = 0;
  std::int64_t step_ = 0;
  std::vector<at::Tensor> losses_;
  TensorsByName best_;
};

}  // namespace autotrainer
