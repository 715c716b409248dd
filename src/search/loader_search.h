#pragma once

// Declares the search for the fastest input-pipeline settings, which `tune-loader` runs.

#include "autotrainer/base/log.h"
#include "autotrainer/plan/resources.h"
#include "search/loader_report.h"
#include "search/loader_trial.h"

#pragma GCC visibility push(default)
namespace autotrainer {

struct LoaderSearchOptions {
  std::string name = {};
  std::string description = {};
  int steps = 100;
  int warmup = 10;
  int max_trials = 6;
  bool auto_batch = false;
  double timeout_s = 900;  ///< The time limit of each trial, in seconds.
  /// The limit on host memory in bytes; by default, nine tenths of the rank's share.
  std::optional<std::int64_t> memory_limit = {};
};

void validate(const LoaderSearchOptions& options);

/// Profiles the plain loader, and then tries the settings that the best profile so far calls for. A
/// trial becomes the best if its results agree with the baseline's and it is clearly faster than
/// the previous best. The final best must beat the baseline again. Throws if the baseline itself
/// fails.
LoaderReport search_loader(const TrialRunner& runner, const Share& share,
                           const LoaderSearchOptions& options, const Log& log);

}  // namespace autotrainer
#pragma GCC visibility pop
