#pragma once

#include <cmath>
#include <cstdint>
#include <limits>
#include <string>
#include <string_view>

namespace autotrainer {

enum class Direction : std::uint8_t { minimize, maximize };

/// "auto" minimizes the loss, and maximizes any other metric.
Direction direction_of(std::string_view metric, std::string_view direction = "auto");
std::string_view name_of(Direction direction);

inline double worst(Direction direction) {
  return (direction == Direction::minimize ? 1 : -1) * std::numeric_limits<double>::infinity();
}

/// By more than `min_delta`. NaN is worse than any number.
inline bool is_better(double value, double than, Direction direction, double min_delta = 0) {
  than = std::isnan(than) ? worst(direction) : than;
  return direction == Direction::minimize ? value < than - min_delta : value > than + min_delta;
}

}  // namespace autotrainer
