#pragma once

// Words the closing summary of a run that was tuned while it ran.

#include <string>

#include "autotrainer/search/report.h"

namespace autotrainer {

/// Formats a duration, as in "0.42 ms" or "12.3 s".
std::string format_duration(double seconds);

/// Returns one sentence on the run's length and the time saved.
std::string headline_of(const RunSummary& run);

/// Returns the summary's lines, or an empty string for a report without a run.
std::string summary_text(const Report& report);

}  // namespace autotrainer
