#pragma once

// Reads and sets environment variables.

#include <map>
#include <optional>
#include <string>

#pragma GCC visibility push(default)
namespace autotrainer {

using Variables = std::map<std::string, std::string>;

/// A snapshot of environment variables. Code that takes one can be tested on fixtures.
class Environment {
 public:
  Environment() = default;
  explicit Environment(Variables variables);
  static Environment current();

  /// Returns whether the variable is set, even to the empty string.
  bool has(const std::string& name) const;
  /// Returns the variable's value, or `fallback` if it is unset or empty.
  std::string text(const std::string& name, const std::string& fallback = {}) const;
  /// Returns the variable as an integer, or no value if it is unset or empty. Throws unless it is a
  /// whole number from `least` to `most`.
  std::optional<int> integer(const std::string& name, int least, int most = 1 << 30) const;

  const Variables& variables() const { return variables_; }

 private:
  Variables variables_;
};

/// Sets the variables in this process's environment.
void set_variables(const Variables& variables);

}  // namespace autotrainer
#pragma GCC visibility pop
