#pragma once

// Whether a metric should be low or high, and how to compare its values.

#include <cmath>
#include <cstdint>
#include <limits>
#include <string>
#include <string_view>

#pragma GCC visibility push(default)
namespace autotrainer {

enum class Direction : std::uint8_t { minimize, maximize };

/// Parses a direction. "auto" minimizes the loss, and maximizes any other metric.
Direction direction_of(std::string_view metric, std::string_view direction = "auto");
std::string_view name_of(Direction direction);

inline double worst(Direction direction) {
  return (direction == Direction::minimize ? 1 : -1) * std::numeric_limits<double>::infinity();
}

/// Returns whether `value` beats `than` by more than `min_delta`. NaN is worse than any number.
inline bool is_better(double value, double than, Direction direction, double min_delta = 0) {
  than = std::isnan(than) ? worst(direction) : than;
  return direction == Direction::minimize ? value < than - min_delta : value > than + min_delta;
}

}  // namespace autotrainer
#pragma GCC visibility pop
