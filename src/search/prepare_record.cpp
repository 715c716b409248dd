// Keeps the record of what `prepare` last chose, behind a lock.

#include "search/prepare_record.h"

#include <mutex>

namespace autotrainer {
namespace {

std::mutex record_mutex;

PrepareRecord& kept_record() {
  static PrepareRecord record;
  return record;
}

}  // namespace

PrepareRecord prepare_record() {
  const std::scoped_lock lock(record_mutex);
  return kept_record();
}

void record_applied(const Settings& settings, const Settings& before, const Wrapping& wrapping) {
  const std::scoped_lock lock(record_mutex);
  kept_record().settings = settings;
  kept_record().before = before;
  kept_record().wrapping = wrapping;
}

void record_step_precision(Precision precision) {
  const std::scoped_lock lock(record_mutex);
  kept_record().step_precision = precision;
}

std::shared_ptr<Report> record_report(Report report) {
  const std::scoped_lock lock(record_mutex);
  return kept_record().report = std::make_shared<Report>(std::move(report));
}

void warn_of_going_live(const std::string& why, const Log& log) {
  log.warn("nothing is measured now, and the run's own steps are tuned instead: " + why);
}

}  // namespace autotrainer
