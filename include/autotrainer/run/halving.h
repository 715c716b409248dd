#pragma once

// The recipe search of C++ programs: quasi-random points, and successive halving.

#include <filesystem>
#include <functional>
#include <optional>
#include <vector>

#include "autotrainer/recipe/space.h"
#include "autotrainer/run/epoch_loop.h"

#pragma GCC visibility push(default)
namespace autotrainer {

struct RecipeTrial {
  Params params = {};
  std::vector<double> scores = {};  ///< The score at each rung that the trial reached.
  bool complete = false;
  std::string error = {};  ///< Without one, a trial that is not complete was pruned.
};

struct Study {
  std::vector<RecipeTrial> trials = {};
  std::size_t best = 0;

  const Params& best_params() const { return trials.at(best).params; }
  double best_score() const { return trials.at(best).scores.back(); }
};

struct HalvingOptions {
  int trials = 20;
  std::optional<Space> space = {};  ///< By default, `default_space`.
  Problem problem = {};
  std::function<double()> found_lr = {};  ///< Finds the rate of the default second trial.
  Direction direction = Direction::minimize;
  std::uint64_t seed = 0;
  std::filesystem::path journal = {};  ///< Finished trials are kept there, and not run again.
  Identity identity = {};
};

/// Trains under `params`, and calls `at_rung` as LoopOptions describes.
using RunTrial =
    std::function<void(const Params&, const std::function<bool(int, double)>& at_rung)>;

/// Runs the search in rounds of one trial for each rank. A trial goes on from a rung if it is in
/// the best third there. If all fail, the first error is thrown. A trial's Preempted stops all
/// ranks.
Study search_by_halving(const RunTrial& run, const HalvingOptions& options, const Peers& peers,
                        const Log& log);

/// Returns whether at most a third of `rivals` beat `score`.
bool is_in_best_third(double score, const std::vector<double>& rivals, Direction direction);

/// Throws unless both numbers are at least 1.
void check_search(int trials, int epochs_per_trial);

}  // namespace autotrainer
#pragma GCC visibility pop
