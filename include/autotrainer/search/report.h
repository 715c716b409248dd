#pragma once

// The report of a speed search: every trial, its outcome, and the winning settings.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "autotrainer/plan/settings.h"

#pragma GCC visibility push(default)
namespace autotrainer {

enum class Status : std::uint8_t {
  baseline,
  faster,  ///< The trial beat the fastest settings found before it.
  not_faster,
  unconfirmed,  ///< The trial measured faster, but not clearly, or not a second time.
  mismatch,     ///< The trial's loss or gradients differ from the baseline's.
  non_finite,
  out_of_memory,
  failed,
  skipped,
  interrupted
};

std::string_view name_of(Status status);

struct Trial {
  std::string label = {};                 ///< How the trial differs from the baseline.
  std::vector<std::string> changes = {};  ///< The candidates that it combines, in order.
  Settings config = {};
  Status status = Status::skipped;
  std::optional<double> speedup = {};  ///< The speedup over the baseline.
  /// The baseline's time divided by `speedup`, so that the machine's drift does not show as a gain.
  std::optional<double> ms_per_step = {};
  double compile_seconds = 0;
  std::string reason = {};
};

struct Report {
  std::vector<Trial> trials = {};  ///< All trials, the baseline first; empty if none ran.
  std::size_t winner = 0;
  Settings config = {};  ///< The winner's settings.
  double search_seconds = 0;
  bool cached = false;
  bool interrupted = false;
  /// Whether time or noise left candidates unjudged, so that a quieter machine might find more.
  bool partial = false;
  /// Why the result says too little to be cached; empty if it is sound. It is not stored.
  std::string doubt = {};

  double speedup() const;
  /// Returns the number of steps after which the search has paid for itself, if it ever does.
  std::optional<std::int64_t> break_even_steps() const;

  /// Returns a table of every trial, followed by the break-even line.
  std::string to_text() const;
  std::string to_json() const;
  /// Parses a report. Throws unless `text` is a whole report from `to_json`.
  static Report from_json(const std::string& text);
};

}  // namespace autotrainer
#pragma GCC visibility pop
