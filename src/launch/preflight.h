#pragma once

#include <vector>

#include "autotrainer/plan/doctor.h"

namespace autotrainer {

/// Probes this machine and its job, and returns what `diagnose` finds in them.
std::vector<Finding> preflight(const Installation& installation);

}  // namespace autotrainer
