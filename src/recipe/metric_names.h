#pragma once

#include <array>
#include <string_view>

namespace autotrainer {

/// In the order of Metric's values.
inline constexpr std::array<std::string_view, 5> kMetricNames = {"loss", "accuracy", "f1", "auc",
                                                                 "r2"};

}  // namespace autotrainer
