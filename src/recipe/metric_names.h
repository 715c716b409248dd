#pragma once

// The names of the built-in metrics, for both languages.

#include <array>
#include <string_view>

#pragma GCC visibility push(default)
namespace autotrainer {

/// The names are in the order of Metric's values.
inline constexpr std::array<std::string_view, 5> kMetricNames = {"loss", "accuracy", "f1", "auc",
                                                                 "r2"};

}  // namespace autotrainer
#pragma GCC visibility pop
