#pragma once

// The sequence of a run, for both languages: check the options and paths, open the checkpoints,
// search, train, and write the weights and the card.

#include <filesystem>
#include <optional>
#include <set>
#include <string>

#include "autotrainer/run/card.h"
#include "autotrainer/system/preempt.h"
#include "run/hooks.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// Where a run writes, and how much it says. An empty path names no file.
struct RunOptions {
  std::filesystem::path save_path = {};  ///< The file for the trained weights.
  std::filesystem::path checkpoint = {};
  std::filesystem::path card = {};     ///< By default, a file beside the weights or the checkpoint.
  std::filesystem::path journal = {};  ///< The program's own file for the search's trials.
  bool has_journal = false;  ///< Whether the program named a place for the search's trials.
  int rank = 0;
  bool progress_bar = false;
};

/// A card to train from again, and what the caller passed with it.
struct ReplayRequest {
  Card card = {};
  /// The names of the arguments that were passed: "model", "loss", "metric" or "optimizer".
  std::set<std::string> given = {};
  std::filesystem::path workload = {};  ///< The workload's file, if it has moved.
};

/// One training run. Every rank makes it before it sets the model up, so that bad options are
/// refused early, and then calls one of `fit`, `train` and `train_from_config`.
class Run {
 public:
  /// Begins the run that `card` describes. Throws for options that are out of range, and on rank 0
  /// for a path that cannot be written. Throws if two of its files would collide. With a checkpoint
  /// or a journal, it watches for signals.
  Run(Card card, RunOptions options, Log log);
  /// Begins a replay, which searches nothing and writes nothing. Throws if the request lacks
  /// something that the card's run had.
  Run(const ReplayRequest& request, Log log, bool progress_bar);

  /// Returns the card, which is filled in as the run goes on.
  Card& card() { return card_; }

  /// Searches for a recipe, unless the checkpoint or the replayed card has one, and trains it. If
  /// training diverges after a sound epoch, it warns and keeps the best epoch.
  Position fit(RunHooks& hooks, SearchHooks& search, const Peers& peers);
  /// Trains under the recipe of auto_recipe.h. If training diverges, the model gets the best
  /// weights before the throw.
  Position train(RunHooks& hooks, const Recipe& recipe, const Peers& peers);
  /// Trains as the card's config says, which must be resolved, with an optimizer whose rate is
  /// `lr`. The config names the files. A card is written only if it has a workload to replay.
  Position train_from_config(RunHooks& hooks, double lr, const Peers& peers);

  /// Logs and returns how a finished replay differs from its card.
  Reproduction compare_with_original() const;

  /// Gives the signals their old handlers, as the destructor would.
  void stop_watching() { watch_.reset(); }

 private:
  std::filesystem::path journal_file() const;
  void check_paths(const std::filesystem::path& resumed_from = {}) const;
  void describe(RunHooks& hooks, const Peers& peers, const Identity& additions = {});
  std::optional<Saved> open_checkpoints(SearchHooks& hooks, Checkpoints& checkpoints) const;
  void choose_recipe(SearchHooks& hooks, const std::optional<Saved>& saved);
  RunLearner& make_learner(RunHooks& hooks, const Recipe& recipe,
                           std::optional<Settings> settings = {});
  void train_epochs(RunLearner& learner, LoopOptions loop, const std::optional<Saved>& saved,
                    const std::function<void()>& require_finite_data, const Peers& peers);
  void write_results(RunHooks& hooks) const;

  Card card_;
  RunOptions options_;
  Log log_;
  std::optional<Card> original_;  ///< The card that is being replayed.
  std::optional<preempt::Watch> watch_;
  Position position_;  ///< The end of the last sound epoch.
};

}  // namespace autotrainer
#pragma GCC visibility pop
