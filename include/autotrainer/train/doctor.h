#pragma once

#include <vector>

#include "autotrainer/plan/doctor.h"

namespace autotrainer {

/// Checks this machine and the LibTorch that this program has loaded. Print it with `to_text`.
std::vector<Finding> doctor();

}  // namespace autotrainer
