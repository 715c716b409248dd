#pragma once

// A site is one thing that techniques are installed on: a model, an optimizer, a loader or the
// process. A rehearsed step is a single site.

#include <cstddef>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "search/tuner/candidate_trial.h"

#pragma GCC visibility push(default)
namespace autotrainer {

using SiteId = std::size_t;

/// What the tuner wants of a site from now on.
struct Orders {
  Settings settings = {};
  std::optional<Settings> check = {};  ///< Settings whose results are to be compared with stock's.
  int check_number = 0;                ///< It tells one check from the next.
  std::set<std::string> timed_kernels = {};  ///< These run beside torch's kernels, to be timed.
  bool is_on_trial = false;                  ///< The settings will change again within a few steps.

  bool operator==(const Orders&) const = default;
};

struct Site {
  std::string name;  ///< It is empty for a rehearsed step.
  SiteKind kind;
  SearchSpace space;  ///< Its candidates have moved into `trials`.
  std::vector<CandidateTrial> trials = {};
  double share = 1;            ///< Its share of a recent step, which is 0 if it took no part.
  double data_share = 0;       ///< The share of a step that is spent waiting for its batches.
  double most_data_share = 0;  ///< The highest so far. A faster loader's turn hides the wait.

  /// Returns a site that has a trial for each of the space's candidates.
  static Site of(std::string name, SiteKind kind, SearchSpace space);

  /// Returns the baseline with the candidates that are on. `exception` is on only if `is_on`.
  Settings settings(const CandidateTrial* exception = nullptr, bool is_on = false) const;
  Orders orders() const;
  /// Returns the trial that is being checked or timed, kernels aside, or null.
  const CandidateTrial* active_trial() const;
  CandidateTrial* active_trial();
  /// Returns the trials in the order in which they began, and then the others.
  std::vector<const CandidateTrial*> trials_in_turn() const;
};

}  // namespace autotrainer
#pragma GCC visibility pop
