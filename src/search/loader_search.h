#pragma once

#include "autotrainer/base/log.h"
#include "autotrainer/plan/resources.h"
#include "search/loader_report.h"
#include "search/loader_trial.h"

namespace autotrainer {

struct LoaderSearchOptions {
  std::string name = {};
  std::string description = {};
  int steps = 100;
  int warmup = 10;
  int max_trials = 6;
  bool auto_batch = false;
  double timeout_s = 900;                         ///< For each trial.
  std::optional<std::int64_t> memory_limit = {};  ///< By default, nine tenths of the share's.
};

void validate(const LoaderSearchOptions& options);

/// Profiles the plain loader, and then tries what the leader's profile calls for. A trial takes
/// the lead if it agrees with the baseline and is clearly faster than the leader; the last leader
/// must beat the baseline afresh. Throws if the baseline itself fails.
LoaderReport search_loader(const Bench& bench, const Share& share,
                           const LoaderSearchOptions& options, const Log& log);

}  // namespace autotrainer
