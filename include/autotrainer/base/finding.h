#pragma once

// Defines Finding, the result of a check or a decision, and its text and JSON forms.

#include <cstdint>
#include <string>
#include <vector>

#pragma GCC visibility push(default)
namespace autotrainer {

enum class Severity : std::uint8_t { ok, warning, failure };

/// A message that a check or a decision has for the user, with its severity and remedy.
struct Finding {
  std::string code;  ///< A stable identifier that programs can match.
  Severity severity = Severity::ok;
  std::string message;
  std::string remedy = {};

  /// Returns the message, followed by the remedy if there is one.
  std::string text() const;
};

bool any_failure(const std::vector<Finding>& findings);

/// Returns a line for each finding, tagged `[ ok ]`, `[warn]` or `[FAIL]`, with its remedy below.
std::string to_text(const std::vector<Finding>& findings);
std::string to_json(const std::vector<Finding>& findings);

}  // namespace autotrainer
#pragma GCC visibility pop
