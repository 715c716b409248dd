#pragma once

// Declares the report of the search for loader settings.

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "autotrainer/search/report.h"
#include "search/profile.h"

#pragma GCC visibility push(default)
namespace autotrainer {

struct LoaderTrial : Profile {
  Status status = Status::skipped;
  /// The speedup over the baseline. It and the throughput are 0 after a failure.
  double speedup = 0;
  std::string reason = {};
};

struct LoaderReport {
  std::string name = {};
  std::string description = {};
  LoaderTrial baseline = {};
  std::vector<LoaderTrial> trials = {};
  /// Each setting that was not tried, with the reason.
  std::vector<std::pair<std::string, std::string>> skipped = {};
  /// The winner's index in `trials`; no value if the baseline won.
  std::optional<std::size_t> winner = {};
  double search_seconds = 0;
  bool interrupted = false;
  /// Which parts of a batch the native loader takes, and what the others cost.
  std::string native_parts = {};

  const LoaderTrial& best() const { return winner ? trials.at(*winner) : baseline; }

  std::string to_text() const;
  std::string to_markdown() const;
  /// Returns one web page with plots. It has no script, and loads nothing.
  std::string to_html() const;
  std::string to_json() const;
};

}  // namespace autotrainer
#pragma GCC visibility pop
