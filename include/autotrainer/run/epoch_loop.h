#pragma once

// The one epoch loop: schedule, validation, early stopping, checkpoints and signals.

#include <functional>
#include <optional>
#include <stdexcept>
#include <vector>

#include "autotrainer/recipe/goal.h"
#include "autotrainer/run/checkpoints.h"

namespace autotrainer {

/// The loss, the score or the weights are NaN or infinite.
class NotFinite : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// NotFinite's message in full, for data that has been found to be finite.
std::string diverged(const std::string& message, double lr);

/// A model with its optimizer and data, in either language.
class Learner {
 public:
  virtual ~Learner() = default;

  /// An epoch's batches follow from its number. The first `skip` were trained on before.
  virtual void begin_epoch(int epoch, std::int64_t skip) = 0;
  /// Returns false, without a step, at the end of the epoch.
  virtual bool step(double lr_factor) = 0;
  /// Of the steps since the last call. Only this waits for the device.
  virtual std::vector<double> take_losses() = 0;
  virtual bool has_finite_weights() = 0;
  /// Rank 0's counts. Nothing without validation data.
  virtual std::optional<double> validate() = 0;
  /// Remembers the weights as they are now.
  virtual void keep_best() = 0;
  virtual Checkpoints::Write collect(const std::filesystem::path& shards) = 0;
};

/// A trial is scored after a ninth, a third and all of its steps, however many epochs those are.
inline constexpr int kRungs = 3;

struct LoopOptions {
  Recipe recipe = {};  ///< With its epochs.
  Params params = {};  ///< For the checkpoints.
  std::int64_t steps_per_epoch = 1;
  std::string metric = "loss";
  Direction direction = Direction::minimize;
  /// Epochs without a gain of more than `min_delta`. Without validation the training loss counts,
  /// and without patience as well the last epoch is the best.
  std::optional<int> patience = {};
  double min_delta = 0;
  Checkpoints* checkpoints = nullptr;
  int save_every_epochs = 1;
  /// Makes it a trial, which is scored at the rungs and not after each epoch. False ends it.
  std::function<bool(int rung, double score)> at_rung = {};
  /// Asked a few times a second in a trial. True throws Preempted.
  std::function<bool()> should_stop = {};
  std::function<void(const Position&)> after_epoch = {};
  bool progress_bar = false;  ///< If standard error is a terminal.
};

void validate(const LoopOptions& options);

/// Trains from `start` on. Throws NotFinite before such a state is kept or saved. With checkpoints,
/// a signal to any rank has all save at the same step and throw Preempted.
Position run_epochs(Learner& learner, const LoopOptions& options, Position start,
                    const Peers& peers, const Log& log);

}  // namespace autotrainer
