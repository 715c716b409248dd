#pragma once

// Declares the entry point of the `doctor` checks, which both languages call.

#include <vector>

#include "autotrainer/plan/doctor.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// Probes this machine and its job, and returns what `diagnose` finds in them.
std::vector<Finding> preflight(const Installation& installation);

}  // namespace autotrainer
#pragma GCC visibility pop
