#pragma once

#include "autotrainer/base/log.h"
#include "autotrainer/plan/candidates.h"
#include "autotrainer/search/budget.h"
#include "autotrainer/search/experiment.h"

namespace autotrainer {

/// Finds the fastest settings of a step. Each candidate is tried on top of the leader, and takes
/// the lead if it agrees with the baseline and is clearly faster. The last leader must then beat
/// the baseline afresh. The subject is left undone. An error in the baseline itself is rethrown.
Report search_step(Subject& subject, const SearchSpace& space, Budget budget, const Log& log,
                   Clock clock = steady_seconds);

}  // namespace autotrainer
