#pragma once

// Finds what slows a tuned run down, and only its author can change.

#include <string>
#include <vector>

#include "search/live/timeline.h"
#include "search/tuner/tuner.h"

namespace autotrainer {

/// Returns advice for a run whose steps are like `typical`.
std::vector<std::string> advice_for(const Iteration& typical, const Tuner& tuner);

}  // namespace autotrainer
