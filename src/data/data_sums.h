#pragma once

// Feeds tensors and loaders to ValueSum, for the identity of a run's data.

#include <string>

#include "autotrainer/data/loader.h"
#include "run/value_sum.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// Adds a tensor's values to the sum. An undefined or nested tensor adds nothing.
void add_values(ValueSum& sum, const at::Tensor& tensor);

/// Returns lines that identify the loader's values, each after a line break. Inputs that are
/// transformed at random are left out. It draws no random number of the program's.
std::string sum_lines_of(const Loader& loader, const Log& log);

}  // namespace autotrainer
#pragma GCC visibility pop
