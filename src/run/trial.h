#pragma once

// What the searches of both languages share: training a trial, logging it, and checking a journal.

#include <functional>
#include <optional>
#include <string>

#include "run/hooks.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// Returns `recipe_from(params)`, which trains for `epochs` unless `params` has its own number.
Recipe recipe_for(const Params& params, const Problem& problem, int epochs, int ranks = 1);

/// Returns what `train` returns. If that throws NotFinite, the error gets its cause: the sample
/// that `require_finite_data` throws for, or else the rate.
Position explaining_divergence(double lr, const std::function<void()>& require_finite_data,
                               const std::function<Position()>& train);

/// How a search follows and ends a trial. LoopOptions describes the first two members.
struct TrialHooks {
  std::function<bool(int rung, double score)> at_rung;
  std::function<bool()> should_stop;
  std::function<void()> require_finite_data;
};

/// Trains one trial quietly, on this rank alone. Returns its last score.
double train_trial(RunLearner& learner, const Recipe& recipe, const TrialHooks& hooks);

/// How a trial ended. A trial that has neither a score nor an error was pruned.
struct TrialOutcome {
  std::int64_t number = 1;  ///< Counted from 1.
  std::optional<double> score = {};
  std::optional<std::string> error = {};
  std::string params = {};
};

/// Logs the end of one of a search's `trials`, as a warning if it failed.
void announce_trial(const TrialOutcome& outcome, int trials, const Log& log);

void announce_best(const std::string& metric, double score, const Params& params, const Log& log);

inline constexpr int kJournalFormat = 1;

/// What a search found in the journal or database that it is about to use.
struct FoundJournal {
  std::string place = {};  ///< How errors name it.
  int format = kJournalFormat;
  std::string study = {};
  std::int64_t trials = 0;
};

/// Throws if the journal has a newer format, or has trials and is not to be resumed.
void check_journal(const FoundJournal& journal, bool resume);

}  // namespace autotrainer
#pragma GCC visibility pop
