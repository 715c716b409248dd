#pragma once

// Declares the search that measures candidate settings on a training step.

#include "autotrainer/base/log.h"
#include "autotrainer/plan/candidates.h"
#include "autotrainer/search/budget.h"
#include "autotrainer/search/experiment.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// Finds the fastest settings of a step. Each candidate is tried on top of the best settings so
/// far, and is kept if it agrees with the baseline and is clearly faster. The subject is restored
/// afterwards. An error in the baseline itself is rethrown.
Report search_step(Subject& subject, const SearchSpace& space, Budget budget, const Log& log,
                   Clock clock = steady_seconds);

}  // namespace autotrainer
#pragma GCC visibility pop
