#pragma once

// The process's one record of what `prepare` last chose. Steps, summaries, training cards and
// `last_report` read it, in both languages.

#include <memory>

#include "autotrainer/base/log.h"
#include "autotrainer/plan/plan.h"
#include "autotrainer/search/report.h"

#pragma GCC visibility push(default)
namespace autotrainer {

struct PrepareRecord {
  Settings settings = {};  ///< What was applied.
  Settings before = {};    ///< How the step would have run otherwise.
  Wrapping wrapping = {};
  /// The precision of `train_step`, autocast and the scaler. It is fp32 on a CPU.
  Precision step_precision = Precision::fp32;
  std::shared_ptr<Report> report = {};  ///< The last search's; null before the first.
};

/// Returns a copy of the record.
PrepareRecord prepare_record();

void record_applied(const Settings& settings, const Settings& before, const Wrapping& wrapping);
void record_step_precision(Precision precision);
std::shared_ptr<Report> record_report(Report report);

/// Warns that `prepare` cannot rehearse the step, and so tunes the run's own. The user's loop may
/// well work, so that is no error.
void warn_of_going_live(const std::string& why, const Log& log);

}  // namespace autotrainer
#pragma GCC visibility pop
