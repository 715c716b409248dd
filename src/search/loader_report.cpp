// Builds the table and conclusions of the loader search's report, and renders them as text,
// Markdown or JSON.

#include "search/loader_report.h"

#include <algorithm>
#include <cctype>

#include "base/format.h"
#include "base/text.h"
#include "search/loader_table.h"
#include "search/profile_json.h"

namespace autotrainer {
namespace {

Cells cells_of(const LoaderTrial& trial) {
  Cells cells = {trial.knobs.label(),
                 std::string(name_of(trial.status)),
                 fmt::format("{:.1f}", trial.throughput),
                 fmt::format("{:.2f}x", trial.speedup),
                 fmt::format("{:.0f}%", 100 * trial.data_wait_frac),
                 fmt::format("{:.1f}", trial.step_p50_ms),
                 fmt::format("{:.1f}", trial.step_p90_ms),
                 fmt::format("{:.1f}", trial.cpu_cores),
                 format_bytes(trial.peak_memory_bytes),
                 trial.reason};
  for (std::size_t column = 0; column < kColumns; ++column) {
    if (trial.throughput == 0 && is_numeric(column)) {
      cells[column].assign(1, '-');
    }
  }
  return cells;
}

/// Replaces control characters with spaces, since one could end a row or command the terminal.
std::string on_one_line(std::string text) {
  std::ranges::replace_if(text, [](unsigned char c) { return std::iscntrl(c) != 0; }, ' ');
  return text;
}

std::string as_markdown(const std::string& text) {
  constexpr std::string_view kMarkup = "\\`*_[]<>|#&~$!@:+-.()";
  const auto line = trim(on_one_line(text));
  std::string escaped;
  for (std::size_t i = 0; i < line.size(); ++i) {
    // These characters are markup only where they begin a list or a link.
    const bool harmless = contains("+-(", line.substr(i, 1))
                              ? i > 0
                              : contains(".:)", line.substr(i, 1)) &&
                                    line.find_first_not_of("0123456789") < i &&
                                    line.compare(i, 3, "://") != 0;
    if (kMarkup.find(line[i]) != std::string_view::npos && !harmless) {
      escaped += '\\';
    }
    escaped += line[i];
  }
  return escaped;
}

std::string markdown_row(const Cells& cells, bool bold) {
  std::string row = "|";
  for (const auto& cell : cells) {
    row += fmt::format(" {0}{1}{0} |", bold && !cell.empty() ? "**" : "", as_markdown(cell));
  }
  return row;
}

Json write_trial(const LoaderTrial& trial) {
  auto json = write_profile(trial);
  json["status"] = name_of(trial.status);
  json["speedup"] = trial.speedup;
  json["reason"] = trial.reason;
  return json;
}

}  // namespace

Cells headings() {
  return {"knobs",  "status", "samples/s", "ratio",  "wait",
          "p50 ms", "p90 ms", "cores",     "memory", "note"};
}

std::vector<Row> rows_of(const LoaderReport& report) {
  std::vector<Row> rows;
  const auto add = [&](const LoaderTrial& trial) {
    rows.push_back({.trial = &trial, .cells = cells_of(trial), .best = &trial == &report.best()});
  };
  add(report.baseline);
  std::ranges::for_each(report.trials, add);
  return rows;
}

std::vector<std::string> conclusions_of(const LoaderReport& report) {
  const auto& best = report.best();
  std::vector lines = {fmt::format("best: {} ({:.2f}x; the search took {:.0f} s{})",
                                   best.knobs.label(), best.speedup, report.search_seconds,
                                   report.interrupted ? ", and was interrupted" : "")};
  if (report.winner) {
    lines.push_back("it is then " + best.diagnosis());
  }
  if (best.knobs.loader.batch_size != report.baseline.knobs.loader.batch_size) {
    lines.emplace_back("a larger batch changes the recipe: check the learning rate");
  }
  if (!report.native_parts.empty()) {
    lines.push_back("with the native loader: " + report.native_parts);
  }
  for (const auto& [what, reason] : report.skipped) {
    lines.push_back(fmt::format("not tried: {} ({})", what, reason));
  }
  return lines;
}

std::string LoaderReport::to_text() const {
  auto rows = rows_of(*this);
  rows.insert(rows.begin(), {.trial = nullptr, .cells = headings(), .best = false});
  std::array<std::size_t, kColumns> widths{};
  for (const auto& row : rows) {
    std::ranges::transform(widths, row.cells, widths.begin(),
                           [](auto width, auto& cell) { return std::max(width, cell.size()); });
  }
  std::vector lines = {name + " is " + baseline.diagnosis()};
  for (const auto& row : rows) {
    std::string line = row.best ? "*" : " ";
    for (std::size_t i = 0; i < kColumns; ++i) {
      line += is_numeric(i) ? fmt::format(" {:>{}} ", row.cells[i], widths[i])
                            : fmt::format(" {:<{}} ", row.cells[i], widths[i]);
    }
    lines.push_back(line.erase(line.find_last_not_of(' ') + 1));
  }
  std::ranges::copy(conclusions_of(*this), std::back_inserter(lines));
  std::ranges::transform(lines, lines.begin(), on_one_line);
  return join(lines, "\n");
}

std::string LoaderReport::to_markdown() const {
  std::string text = "# Input pipeline of " + as_markdown(name) + "\n\n";
  text += description.empty() ? "" : as_markdown(description) + "\n\n";
  text += "The plain loader is " + as_markdown(baseline.diagnosis()) + ".\n\n";
  text += markdown_row(headings(), false) + "\n|";
  for (std::size_t column = 0; column < kColumns; ++column) {
    text += is_numeric(column) ? "--:|" : "---|";
  }
  for (const auto& row : rows_of(*this)) {
    text.append("\n").append(markdown_row(row.cells, row.best));
  }
  text += "\n\n";
  for (const auto& line : conclusions_of(*this)) {
    text += fmt::format("- {}\n", as_markdown(line));
  }
  return text;
}

std::string LoaderReport::to_json() const {
  Json json = {{"format", 1},
               {"name", name},
               {"description", description},
               {"baseline", write_trial(baseline)},
               {"trials", Json::array()},
               {"best", write_trial(best())},
               {"skipped", Json::array()},
               {"native_parts", native_parts},
               {"search_seconds", search_seconds},
               {"interrupted", interrupted}};
  for (const auto& trial : trials) {
    json["trials"].push_back(write_trial(trial));
  }
  for (const auto& [what, reason] : skipped) {
    json["skipped"].push_back({{"what", what}, {"reason", reason}});
  }
  return dump(json);
}

}  // namespace autotrainer
