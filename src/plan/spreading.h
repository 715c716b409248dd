#pragma once

// Declares the checks that C++ and Python make before they distribute a model and its data over
// ranks.

#include <cstdint>
#include <optional>
#include <string>

#include "autotrainer/base/finding.h"
#include "autotrainer/base/peers.h"

#pragma GCC visibility push(default)
namespace autotrainer {

inline constexpr const char* kMeasureFirst =
    "autotune and auto_bs measure the plain model, and this one is spread over ranks already. Ask "
    "for them in the first call of prepare, with the model as it was built.";

/// Returns why the model cannot be distributed, or an empty string, for Traits::spread_obstacle.
std::string spread_obstacle_of(bool is_spread, bool is_trainable);

/// Returns a warning if the optimizer has `count` > 0 trained parameters that the model lacks.
std::optional<Finding> check_outside_parameters(std::int64_t count);

/// Throws on every rank unless all have `length` samples or batches to split.
void require_same_length(const Peers& peers, std::int64_t length);

/// Returns a warning if `selection` differs between ranks. It identifies the samples that a rank's
/// loader draws from.
std::optional<Finding> check_same_selection(const Peers& peers, const std::string& selection);

}  // namespace autotrainer
#pragma GCC visibility pop
