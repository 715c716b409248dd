// Formats the findings of checks as text or JSON.

#include "autotrainer/base/finding.h"

#include <algorithm>
#include <array>

#include "base/json.h"
#include "base/text.h"

namespace autotrainer {

std::string Finding::text() const { return remedy.empty() ? message : message + ". " + remedy; }

bool any_failure(const std::vector<Finding>& findings) {
  return std::ranges::any_of(findings, [](auto& f) { return f.severity == Severity::failure; });
}

std::string to_text(const std::vector<Finding>& findings) {
  constexpr std::array kTags = {"[ ok ] ", "[warn] ", "[FAIL] "};
  std::vector<std::string> lines;
  for (const auto& finding : findings) {
    lines.push_back(kTags.at(static_cast<std::size_t>(finding.severity)) + finding.message);
    if (!finding.remedy.empty()) {
      lines.push_back("       fix: " + finding.remedy);
    }
  }
  return join(lines, "\n");
}

std::string to_json(const std::vector<Finding>& findings) {
  constexpr std::array kNames = {"ok", "warn", "fail"};
  auto checks = Json::array();
  for (const auto& finding : findings) {
    checks.push_back({{"code", finding.code},
                      {"status", kNames.at(static_cast<std::size_t>(finding.severity))},
                      {"message", finding.message},
                      {"remedy", finding.remedy}});
  }
  return dump({{"ok", !any_failure(findings)}, {"checks", checks}});
}

}  // namespace autotrainer
