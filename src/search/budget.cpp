// Converts a search's time budget from a name or a number to seconds, and validates it.

#include "autotrainer/search/budget.h"

#include <cmath>
#include <map>

#include "base/errors.h"
#include "base/format.h"
#include "base/text.h"

namespace autotrainer {
namespace {

double seconds_of(const char* name) {
  const std::map<std::string, double> named = {{"fast", 120}, {"balanced", 360}, {"max", 900}};
  const auto found = named.find(lowercase(trim(name)));
  require(
      found != named.end(),
      fmt::format("Unknown budget '{}'. Use one of: fast, balanced, max, or a number of seconds.",
                  name));
  return found->second;
}

}  // namespace

Budget::Budget(double seconds) : seconds_(seconds) {
  require(std::isfinite(seconds) && seconds > 0,
          fmt::format("The budget is {} seconds. Give a positive number, or fast, balanced or max.",
                      seconds));
}

Budget::Budget(const char* name) : seconds_(seconds_of(name)) {}

}  // namespace autotrainer
