// Takes snapshots of the process's environment variables, and parses and sets their values.

#include "autotrainer/base/environment.h"

#include <unistd.h>

#include <cstdlib>
#include <stdexcept>
#include <utility>

#include "base/format.h"
#include "base/text.h"

namespace autotrainer {

Environment::Environment(Variables variables) : variables_(std::move(variables)) {}

Environment Environment::current() {
  Variables variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view pair(*entry);
    if (const auto equals = pair.find('='); equals != std::string_view::npos) {
      variables.emplace(pair.substr(0, equals), pair.substr(equals + 1));
    }
  }
  return Environment(std::move(variables));
}

bool Environment::has(const std::string& name) const { return variables_.contains(name); }

std::string Environment::text(const std::string& name, const std::string& fallback) const {
  const auto found = variables_.find(name);
  return found == variables_.end() || found->second.empty() ? fallback : found->second;
}

std::optional<int> Environment::integer(const std::string& name, int least, int most) const {
  const auto value = text(name);
  if (value.empty()) {
    return std::nullopt;
  }
  const auto number = parse_integer(value);
  if (!number || *number < least || *number > most) {
    throw std::invalid_argument(
        fmt::format("{} is '{}'. Set it to a whole number from {} to {}, or unset it.", name, value,
                    least, most));
  }
  return static_cast<int>(*number);
}

void set_variables(const Variables& variables) {
  for (const auto& [name, value] : variables) {
    ::setenv(name.c_str(), value.c_str(), /*overwrite=*/1);
  }
}

}  // namespace autotrainer
