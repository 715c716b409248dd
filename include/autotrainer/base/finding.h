#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace autotrainer {

enum class Severity : std::uint8_t { ok, warning, failure };

/// Something that a check or a decision has to tell the user.
struct Finding {
  std::string code;  ///< Stable, for programs.
  Severity severity = Severity::ok;
  std::string message;
  std::string remedy = {};

  /// The message, then the remedy if there is one.
  std::string text() const;
};

bool any_failure(const std::vector<Finding>& findings);

/// A line for each finding, tagged `[ ok ]`, `[warn]` or `[FAIL]`, with its remedy below it.
std::string to_text(const std::vector<Finding>& findings);
std::string to_json(const std::vector<Finding>& findings);

}  // namespace autotrainer
