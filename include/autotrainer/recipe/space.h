#pragma once

// Search spaces for recipes: their dimensions, the default space, and points within them.

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "autotrainer/recipe/recipe.h"

#pragma GCC visibility push(default)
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
/// Returns a line of text for each dimension.
std::string to_text(const Space& space);

/// Throws unless the dimension has valid bounds or choices.
void validate(const std::string& name, const Dimension& dimension);
/// Throws unless each point of the space is a recipe that the problem can follow.
void validate(const Space& space, const Problem& problem);

/// Returns the space that is searched by default. It contains the plain recipe.
Space default_space(const Problem& problem);

/// Return the default search's first two trials: the plain recipe, and the standard one at a rate
/// that the range test found.
Params plain_params(const Problem& problem);
Params standard_params(const Problem& problem, double found_lr);

/// Returns the default space, with each range made ten times as wide if `best` lies at its edge.
Space widened(Space space, const Params& best);

/// Returns one point of a sequence that covers the space evenly. `seed` shifts the sequence.
Params quasi_random(const Space& space, std::int64_t number, std::uint64_t seed);

}  // namespace autotrainer
#pragma GCC visibility pop
