// Computes a search report's speedup and break-even point, and formats the report as a table.

#include "autotrainer/search/report.h"

#include <algorithm>
#include <cmath>

#include "base/format.h"
#include "base/text.h"
#include "search/run_summary.h"

namespace autotrainer {
namespace {

std::string row(const Trial& trial, bool winner, std::size_t width) {
  const auto ms = trial.ms_per_step ? fmt::format("{:.3f}", *trial.ms_per_step) : "-";
  const auto ratio = trial.speedup ? fmt::format("{:.2f}x", *trial.speedup) : "-";
  const auto compile =
      trial.compile_seconds > 0 ? fmt::format("{:.1f} s", trial.compile_seconds) : "-";
  return fmt::format("{} {:<{}}  {:<13} {:>9} {:>7} {:>8}{}{}", winner ? '*' : ' ', trial.label,
                     width, name_of(trial.status), ms, ratio, compile,
                     trial.reason.empty() ? "" : "  ", trial.reason);
}

double ms_saved_per_step(const Report& report) {
  if (report.trials.empty()) {
    return 0;
  }
  return report.trials.front().ms_per_step.value_or(0) -
         report.trials.at(report.winner).ms_per_step.value_or(0);
}

std::string break_even_line(const Report& report) {
  const auto cost = fmt::format("the search took {:.1f} s{}", report.search_seconds,
                                report.cached ? " once (this result is cached)" : "");
  if (const auto steps = report.break_even_steps()) {
    return fmt::format("break-even after {}: {} and saves {:.3f} ms a step",
                       count_of(*steps, "step"), cost, ms_saved_per_step(report));
  }
  const auto timed =
      std::ranges::count_if(report.trials, [](auto& t) { return t.speedup.has_value(); });
  return fmt::format("no break-even: {} and {}", cost,
                     timed > 1 ? "found nothing clearly faster" : "timed no candidate");
}

}  // namespace

double Report::speedup() const {
  return trials.empty() ? 1 : trials.at(winner).speedup.value_or(1);
}

std::optional<std::int64_t> Report::break_even_steps() const {
  const double saved = ms_saved_per_step(*this);
  if (saved <= 0) {
    return std::nullopt;
  }
  return static_cast<std::int64_t>(std::ceil(search_seconds * 1000 / saved));
}

std::string Report::to_text() const {
  if (trials.empty()) {
    return run ? summary_text(*this) : "nothing was measured: the settings come from fixed rules";
  }
  std::size_t width = 0;
  for (const auto& trial : trials) {
    width = std::max(width, trial.label.size());
  }
  std::vector lines = {fmt::format("  {:<{}}  {:<13} {:>9} {:>7} {:>8}", "config", width, "status",
                                   "ms/step", "ratio", "compile")};
  for (std::size_t i = 0; i < trials.size(); ++i) {
    lines.push_back(row(trials[i], run ? trials[i].status == Status::faster : i == winner, width));
  }
  if (run) {
    return join(lines, "\n") + "\n" + summary_text(*this);
  }
  lines.push_back(fmt::format("* winner: {}, {:.2f}x{}", trials.at(winner).label, speedup(),
                              interrupted ? " (interrupted: the best so far)" : ""));
  lines.push_back(break_even_line(*this));
  return join(lines, "\n");
}

}  // namespace autotrainer
