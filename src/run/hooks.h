#pragma once

// What a language supplies to a Run: the steps that touch tensors.

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "autotrainer/plan/settings.h"
#include "autotrainer/run/epoch_loop.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// A Learner that can also count its batches and load a checkpoint.
class RunLearner : public Learner {
 public:
  /// Returns the number of batches that this rank reads in an epoch.
  virtual std::int64_t batches_per_epoch() = 0;
  /// Loads the state that `collect` saved. Returns whether that included the optimizer's.
  virtual bool resume(const Saved& saved) = 0;
};

/// A model with its data and loss, as every kind of run needs them. All ranks get the same calls.
class RunHooks {
 public:
  virtual ~RunHooks() = default;

  /// Returns the description by which a checkpoint or a card of another run is recognized.
  virtual Identity identity() = 0;
  /// Returns a digest of the model's present weights.
  virtual std::string digest_weights() = 0;
  /// Returns `environment_of` the training device, with the language's own versions added.
  virtual std::map<std::string, std::string> environment() = 0;

  /// Prepares the model for training and returns its learner, which the hooks own. If `settings`
  /// has a value, those speed settings are applied and none are chosen.
  virtual RunLearner& make_learner(const Recipe& recipe,
                                   const std::optional<Settings>& settings) = 0;
  /// Ends the tuning of a run that tunes itself, and returns the settings that it then keeps.
  virtual std::optional<Settings> fix_choices() { return std::nullopt; }
  /// Throws an error that names the sample, if the data holds NaN or Inf.
  virtual void require_finite_data() = 0;

  /// Gives the resulting model the weights that the learner kept as its best.
  virtual void use_best_weights() = 0;
  virtual void save_weights(const std::filesystem::path& path) = 0;
};

/// The further steps of `fit`, which searches for a recipe before it trains.
class SearchHooks {
 public:
  virtual ~SearchHooks() = default;

  virtual Problem problem() = 0;
  /// Returns the name under which validation scores are logged.
  virtual std::string metric_name() = 0;

  /// Returns the writer of a checkpoint that holds only the model's present weights.
  virtual Checkpoints::Write collect_initial_weights(const std::filesystem::path& shards) = 0;
  virtual void load_initial_weights(const Saved& saved) = 0;

  /// Runs the search and returns the best recipe. `journal` keeps the finished trials unless the
  /// program named a place for them; it is empty in a run without a checkpoint.
  virtual Params search(const std::filesystem::path& journal) = 0;
  /// Reads the trials of a search that ended before the run was resumed.
  virtual void load_search(const std::filesystem::path& journal) = 0;
};

}  // namespace autotrainer
#pragma GCC visibility pop
