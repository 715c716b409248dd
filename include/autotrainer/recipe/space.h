#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "autotrainer/recipe/recipe.h"

namespace autotrainer {

struct Dimension {
  enum class Kind : std::uint8_t { loguniform, uniform, integer, categorical };

  Kind kind = Kind::categorical;
  double low = 0;
  double high = 0;
  std::vector<Value> choices = {};
};

inline Dimension loguniform(double low, double high) {
  return {.kind = Dimension::Kind::loguniform, .low = low, .high = high};
}
inline Dimension uniform(double low, double high) {
  return {.kind = Dimension::Kind::uniform, .low = low, .high = high};
}
inline Dimension integer(double low, double high) {
  return {.kind = Dimension::Kind::integer, .low = low, .high = high};
}
inline Dimension categorical(std::vector<Value> choices) { return {.choices = std::move(choices)}; }

using Space = std::map<std::string, Dimension>;

Dimension::Kind parse_kind(std::string_view name);
std::string_view name_of(Dimension::Kind kind);
/// A line for each dimension.
std::string to_text(const Space& space);

/// Throws unless the range is one.
void validate(const std::string& name, const Dimension& dimension);
/// Throws unless each of its points is a recipe that the problem can follow.
void validate(const Space& space, const Problem& problem);

/// It holds the plain recipe.
Space default_space(const Problem& problem);

/// The default space's first two trials: the plain recipe, and the standard one at a found rate.
Params plain_params(const Problem& problem);
Params standard_params(const Problem& problem, double found_lr);

/// The default space, with each range that `best` lies at the edge of made ten times as wide.
Space widened(Space space, const Params& best);

/// The `number`-th point of a sequence that covers the space evenly. `seed` shifts the sequence.
Params quasi_random(const Space& space, std::int64_t number, std::uint64_t seed);

}  // namespace autotrainer
