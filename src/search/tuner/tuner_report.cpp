// Turns the tuner's trials into the rows of a report.

#include <algorithm>
#include <array>

#include "base/format.h"
#include "base/text.h"
#include "search/tuner/tuner.h"

namespace autotrainer {
namespace {

using TrialAtSite = std::pair<const CandidateTrial*, const Site*>;

std::vector<TrialAtSite> all_in_turn(const Tuner& tuner) {
  std::vector<TrialAtSite> all;
  for (const auto& site : tuner.sites()) {
    for (const auto& trial : site.trials) {
      if (!trial.calls.was_idle()) {  // Such a kernel was never a choice.
        all.emplace_back(&trial, &site);
      }
    }
  }
  std::ranges::stable_sort(
      all, {}, [](auto& each) { return std::pair(each.first->turn == 0, each.first->turn); });
  return all;
}

/// Returns the status and the reason of a trial, also of one that has not ended.
std::pair<Status, std::string> standing_of(const CandidateTrial& trial, const Site& site,
                                           const Tuner& tuner) {
  const bool is_decided = trial.stage == CandidateTrial::Stage::decided;
  if (trial.is_on) {
    const bool is_unmeasured = is_decided && !trial.gain;
    const auto why = is_unmeasured ? trial.reason : gain_text(trial);
    const auto* caveat = !is_decided && trial.gain ? ", so far" : "";
    return {Status::faster, site.name.empty() ? "" : why + caveat};
  }
  if (is_decided || trial.status == Status::not_faster) {
    return {trial.status, trial.reason};
  }
  if (trial.gain) {
    return {Status::unconfirmed, "no clear gain: " + trial.timings.comparison().describe()};
  }
  const auto why = trial.is_active() ? "" : tuner.why_waiting(trial, site);
  return {Status::skipped, why.empty() ? "the run ended before its trial did" : why};
}

/// Returns a trial's row, on top of `leader`, the last row before it that won.
Trial row_of(const CandidateTrial& trial, const Site& site, const Trial& leader,
             const Tuner& tuner) {
  const auto& candidate = trial.candidate;
  Trial row{.label = candidate.label, .changes = leader.changes, .config = leader.config};
  row.changes.push_back(candidate.label);
  candidate.change(row.config);
  row.config.call_choices.insert(trial.calls.choices().begin(), trial.calls.choices().end());
  std::tie(row.status, row.reason) = standing_of(trial, site, tuner);
  row.compile_seconds = trial.compile_seconds;
  if (!site.name.empty()) {
    row.label = site.name + ": " + candidate.label;
  } else if (trial.turn > 0 && row.config != leader.config) {
    row.label = join(differences(row.config, site.space.baseline), " + ");
  }
  if (row.status <= Status::unconfirmed) {  // The later statuses are failures.
    row.speedup = leader.speedup.value_or(1) * trial.gain.value_or(Gain{}).of_step;
  }
  return row;
}

}  // namespace

std::string gain_text(const CandidateTrial& trial) {
  if (!trial.gain) {
    return "it is rarely slower, and is measured later";
  }
  constexpr std::array kParts = {"a step is", "the passes of a step are", "its batches come",
                                 "its update is", "the calls that it serves are"};
  return fmt::format("{} {:.2f} times as fast",
                     kParts.at(static_cast<std::size_t>(trial.candidate.part)),
                     trial.gain->of_part);
}

Report report_of(const Tuner& tuner, double baseline_seconds) {
  Report report;
  auto& rows = report.trials;
  rows.push_back({.label = "baseline", .status = Status::baseline, .speedup = 1});
  for (const auto& site : tuner.sites()) {
    if (site.name.empty() || site.kind == SiteKind::process) {
      rows.front().config = site.space.baseline;
    }
  }
  for (const auto& [trial, site] : all_in_turn(tuner)) {
    rows.push_back(row_of(*trial, *site, rows[report.winner], tuner));
    report.winner = trial->is_on ? rows.size() - 1 : report.winner;
  }
  report.config = rows[report.winner].config;
  for (auto& row : rows) {
    if (row.status == Status::not_faster && row.speedup > report.speedup()) {
      row.status = Status::unconfirmed;  // "not faster" would contradict its ratio.
      row.reason = "no clear gain: " + row.reason;
    }
    if (row.speedup && baseline_seconds > 0) {
      row.ms_per_step = 1000 * baseline_seconds / *row.speedup;
    }
  }
  return report;
}

}  // namespace autotrainer
