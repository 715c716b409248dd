#pragma once

// The one epoch loop: schedule, validation, early stopping, checkpoints and signals.

#include <functional>
#include <optional>
#include <stdexcept>
#include <vector>

#include "autotrainer/recipe/goal.h"
#include "autotrainer/run/checkpoints.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// The error for a loss, a score or weights that are NaN or infinite.
class NotFinite : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Returns a NotFinite's message with the rate as its cause, once the data is known to be finite.
std::string diverged(const std::string& message, double lr);

/// A model with its optimizer and data, in either language.
class Learner {
 public:
  virtual ~Learner() = default;

  /// Begins an epoch, whose batches follow from its number, and passes over its first `skip` steps.
  virtual void begin_epoch(int epoch, std::int64_t skip) = 0;
  /// Takes one step. At the end of the epoch it takes none, and returns false.
  virtual bool step(double lr_factor) = 0;
  /// Returns the losses of the steps since the last call. It waits for the device; `step` does not.
  virtual std::vector<double> take_losses() = 0;
  virtual bool has_finite_weights() = 0;
  /// Returns the validation score, or no value without validation data. Rank 0's score is used.
  virtual std::optional<double> validate() = 0;
  /// Remembers the weights as they are now.
  virtual void keep_best() = 0;
  /// Gathers the state for a checkpoint, as Checkpoints::Collect describes.
  virtual Checkpoints::Write collect(const std::filesystem::path& shards) = 0;
};

/// A trial is scored after a ninth, a third and all of its steps, however many epochs those are.
inline constexpr int kRungs = 3;

struct LoopOptions {
  Recipe recipe = {};  ///< Its `epochs` must be set.
  Params params = {};  ///< The searched parameters, which checkpoints record.
  std::int64_t steps_per_epoch = 1;
  std::string metric = "loss";
  Direction direction = Direction::minimize;
  /// Training stops after this many epochs without a gain of more than `min_delta`. Without
  /// validation the training loss counts, and without patience as well the last epoch is the best.
  std::optional<int> patience = {};
  double min_delta = 0;
  Checkpoints* checkpoints = nullptr;
  int save_every_epochs = 1;
  /// If set, the run is a trial, which is scored at the rungs and not after each epoch. It gets
  /// each score, and ends the trial by returning false.
  std::function<bool(int rung, double score)> at_rung = {};
  /// A trial calls this a few times a second, and throws Preempted if it returns true.
  std::function<bool()> should_stop = {};
  std::function<void(const Position&)> after_epoch = {};
  bool progress_bar = false;  ///< It is shown only if standard error is a terminal.
};

void validate(const LoopOptions& options);

/// Trains from `start` on. Throws NotFinite before such a state is kept or saved. With checkpoints,
/// a signal to any rank has all save at the same step and throw Preempted.
Position run_epochs(Learner& learner, const LoopOptions& options, Position start,
                    const Peers& peers, const Log& log);

}  // namespace autotrainer
#pragma GCC visibility pop
