#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "autotrainer/search/report.h"
#include "search/profile.h"

namespace autotrainer {

struct LoaderTrial : Profile {
  Status status = Status::skipped;
  double speedup = 0;  ///< Over the baseline. It and the throughput are 0 after a failure.
  std::string reason = {};
};

struct LoaderReport {
  std::string name = {};
  std::string description = {};
  LoaderTrial baseline = {};
  std::vector<LoaderTrial> trials = {};
  std::vector<std::pair<std::string, std::string>> skipped = {};  ///< What was not tried, and why.
  std::optional<std::size_t> winner = {};  ///< Among `trials`; nothing if the baseline won.
  double search_seconds = 0;
  bool interrupted = false;

  const LoaderTrial& best() const { return winner ? trials.at(*winner) : baseline; }

  std::string to_text() const;
  std::string to_markdown() const;
  /// One page with its plots. It has no script, and loads nothing.
  std::string to_html() const;
  std::string to_json() const;
};

}  // namespace autotrainer
