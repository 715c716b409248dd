// Parses and names the direction in which a metric improves.

#include "autotrainer/recipe/goal.h"

#include <array>

#include "base/errors.h"
#include "base/text.h"

namespace autotrainer {
namespace {

constexpr std::array<std::string_view, 3> kDirections = {"minimize", "maximize", "auto"};

}  // namespace

Direction direction_of(std::string_view metric, std::string_view direction) {
  const auto chosen = choose("direction", direction, kDirections);
  if (kDirections.at(chosen) != "auto") {
    return static_cast<Direction>(chosen);
  }
  return lowercase(metric) == "loss" ? Direction::minimize : Direction::maximize;
}

std::string_view name_of(Direction direction) {
  return kDirections.at(static_cast<std::size_t>(direction));
}

}  // namespace autotrainer
