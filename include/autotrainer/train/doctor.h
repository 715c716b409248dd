#pragma once

// Declares `doctor`, which checks that a C++ program's machine is ready for training.

#include <vector>

#include "autotrainer/plan/doctor.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// Checks this machine and the LibTorch that this program has loaded. Print the result with
/// `to_text`.
std::vector<Finding> doctor();

}  // namespace autotrainer
#pragma GCC visibility pop
