#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "autotrainer/plan/settings.h"

namespace autotrainer {

enum class Status : std::uint8_t {
  baseline,
  faster,  ///< It beat the leader of its time.
  not_faster,
  unconfirmed,  ///< It led, but did not win again against the baseline.
  mismatch,     ///< Its loss or gradients are not the baseline's.
  non_finite,
  out_of_memory,
  failed,
  skipped,
  interrupted
};

std::string_view name_of(Status status);

struct Trial {
  std::string label = {};                 ///< How it differs from the baseline.
  std::vector<std::string> changes = {};  ///< The candidates that it is made of, in order.
  Settings config = {};
  Status status = Status::skipped;
  std::optional<double> speedup = {};  ///< Over the baseline.
  /// The baseline's time over `speedup`, so that the machine's drift does not show as a gain.
  std::optional<double> ms_per_step = {};
  double compile_seconds = 0;
  std::string reason = {};
};

struct Report {
  std::vector<Trial> trials = {};  ///< The baseline first. Empty if nothing was measured.
  std::size_t winner = 0;
  Settings config = {};  ///< The winner's.
  double search_seconds = 0;
  bool cached = false;
  bool interrupted = false;

  double speedup() const;
  /// The steps after which the search has paid for itself; nothing if it never does.
  std::optional<std::int64_t> break_even_steps() const;

  /// A table of every trial, then the break-even line.
  std::string to_text() const;
  std::string to_json() const;
  /// Throws unless `text` is a whole report from `to_json`.
  static Report from_json(const std::string& text);
};

}  // namespace autotrainer
