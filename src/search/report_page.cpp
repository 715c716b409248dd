// Renders the report of a search or of a tuned run as a web page.

#include <algorithm>

#include "autotrainer/search/report.h"
#include "base/format.h"
#include "search/page.h"
#include "search/run_summary.h"

namespace autotrainer {
namespace {

std::string parts_plot(const RunSummary& run) {
  const double whole = run.step_seconds();
  if (whole <= 0) {
    return {};
  }
  auto html = fmt::format("<h2>Where a step's {} go now</h2>\n<div class=\"plot\">\n",
                          format_duration(whole));
  for (const auto& [part, seconds] : run.step_parts) {
    html += plot_row(part, bar(part == "data" ? "wait" : "compute", seconds / whole),
                     fmt::format("{} ({:.0f}%)", format_duration(seconds), 100 * seconds / whole),
                     false);
  }
  return html + "</div>\n";
}

std::string history_plot(const RunSummary& run) {
  if (run.history.size() < 3) {
    return {};
  }
  std::vector<double> times;
  times.reserve(run.history.size());
  for (const auto& [steps, seconds] : run.history) {
    times.push_back(seconds);
  }
  // A pause or a compile would flatten all the rest, so the scale ends near the usual steps.
  std::ranges::sort(times);
  const double top = std::min(1.1 * times.back(), 4 * times[times.size() * 3 / 4]);
  const auto last = static_cast<double>(run.history.back().first);
  std::string points;
  double left = 0;
  for (const auto& [steps, seconds] : run.history) {
    const double right = 1000 * static_cast<double>(steps) / last;
    points += fmt::format("{0:.1f},{2:.1f} {1:.1f},{2:.1f} ", left, right,
                          100 * (1 - std::min(seconds / top, 1.0)));
    left = right;
  }
  return fmt::format(
      "<h2>The time of a step during the run, with trials, validation and pauses</h2>\n"
      "<div>{}</div>\n<svg viewBox=\"0 0 1000 100\" preserveAspectRatio=\"none\" role=\"img\" "
      "aria-label=\"The time of a step during the run\"><polyline points=\"{}\"/></svg>\n"
      "<div class=\"ends\"><span>0</span><span>step {}</span></div>\n",
      format_duration(top), points, last);
}

std::string gains_plot(const Report& report) {
  double most = 0;
  for (const auto& trial : report.trials) {
    most = std::max(most, trial.speedup.value_or(0));
  }
  std::string html;
  for (const auto& trial : report.trials) {
    if (trial.speedup) {
      const bool is_on = trial.status == Status::faster;
      html += plot_row(trial.label, bar(is_on ? "best" : "plain", *trial.speedup / most),
                       fmt::format("{:.2f}x", *trial.speedup), is_on);
    }
  }
  return "<h2>The speed of a step, with each candidate on top of the winners above it</h2>\n"
         "<div class=\"plot\">\n" +
         html + "</div>\n";
}

std::string trials_table(const Report& report) {
  std::string html =
      "<h2>All candidates</h2>\n<div class=\"scroll\"><table>\n"
      "<tr><th>Candidate</th><th>Outcome</th><th>Detail</th></tr>\n";
  for (const auto& trial : report.trials) {
    html += fmt::format("<tr class=\"{}\"><td>{}</td><td>{}</td><td>{}</td></tr>\n",
                        trial.status == Status::faster ? "winner" : "", escaped(trial.label),
                        name_of(trial.status), escaped(trial.reason));
  }
  return html + "</table></div>\n";
}

std::string titled_list(const char* title, const std::vector<std::string>& lines) {
  return lines.empty() ? "" : fmt::format("<h2>{}</h2>\n{}", title, bullet_list(lines));
}

}  // namespace

std::string Report::to_html() const {
  auto html = page_start("Tuning report");
  if (run) {
    html += "<p>" + escaped(headline_of(*run)) + ".</p>\n";
    html += titled_list("What is on", run->changes);
    html += titled_list("What only you can change", run->advice);
    html += parts_plot(*run) + history_plot(*run);
  }
  if (!trials.empty()) {
    html += gains_plot(*this) + trials_table(*this);
  }
  return html + "</body></html>\n";
}

}  // namespace autotrainer
