#pragma once

#include <map>
#include <optional>
#include <string>

namespace autotrainer {

using Variables = std::map<std::string, std::string>;

/// Environment variables as a value, so that what depends on them is tested on fixtures.
class Environment {
 public:
  Environment() = default;
  explicit Environment(Variables variables);
  static Environment current();

  /// Whether the variable is set, even to nothing.
  bool has(const std::string& name) const;
  /// The value; `fallback` when it is unset or empty.
  std::string text(const std::string& name, const std::string& fallback = {}) const;
  /// The value; nothing when it is unset or empty. Throws unless it is a whole number in range.
  std::optional<int> integer(const std::string& name, int least, int most = 1 << 30) const;

  const Variables& variables() const { return variables_; }

 private:
  Variables variables_;
};

/// Sets them in this process.
void set_variables(const Variables& variables);

}  // namespace autotrainer
