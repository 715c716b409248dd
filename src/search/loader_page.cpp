// Renders the loader search's report as a web page. The bars of its plots are plain boxes, so they
// reflow and print.

#include <algorithm>

#include "base/format.h"
#include "search/loader_report.h"
#include "search/loader_table.h"

namespace autotrainer {
namespace {

constexpr std::string_view kHead = R"(<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --plain: #8a94a3; --best: #1f9d6b; --wait: #e08a1e;
  --compute: #3f7fd9; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 68rem; margin: 2rem auto; padding: 0 1rem;
  overflow-wrap: anywhere; }
h2 { font-size: 1.1rem; margin-top: 2rem; }
.plot { display: grid; grid-template-columns: fit-content(40%) 1fr max-content; gap: .4rem .8rem;
  align-items: center; }
.track { display: flex; height: 1.3rem; }
.plain { background: var(--plain); } .best { background: var(--best); }
.wait { background: var(--wait); } .compute { background: var(--compute); }
.key { display: inline-block; width: .8rem; height: .8rem; margin: 0 .3rem 0 .8rem; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; overflow-wrap: normal; }
th, td { padding: .3rem .5rem; text-align: left; border-bottom: 1px solid #8885; }
.number { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums; }
.winner { font-weight: 600; }
</style>
)";

std::string escaped(std::string_view text) {
  std::string safe;
  for (const char c : text) {
    const bool markup = std::string_view("<>&\"'").find(c) != std::string_view::npos;
    safe += markup ? fmt::format("&#{};", static_cast<int>(c)) : std::string(1, c);
  }
  return safe;
}

std::string bar(const char* kind, double share) {
  return fmt::format(R"(<div class="{}" style="width:{:.2f}%"></div>)", kind, 100 * share);
}

std::string plotted(const Row& row, const std::string& bars, const std::string& value) {
  return fmt::format(
      R"(<div class="{}">{}</div><div class="track">{}</div><div class="number">{}</div>)"
      "\n",
      row.best ? "winner" : "", escaped(row.cells[0]), bars,
      row.trial->throughput > 0 ? value : escaped(row.cells[1]));
}

std::string throughput_plot(const std::vector<Row>& rows) {
  double most = 0;
  for (const auto& row : rows) {
    most = std::max(most, row.trial->throughput);
  }
  std::string html = "<h2>Throughput, in samples a second</h2>\n<div class=\"plot\">\n";
  for (const auto& row : rows) {
    html += plotted(row, bar(row.best ? "best" : "plain", row.trial->throughput / most),
                    fmt::format("{} ({})", row.cells[2], row.cells[3]));
  }
  return html + "</div>\n";
}

std::string wait_plot(const std::vector<Row>& rows) {
  const auto ms_of = [](const Row& row) {
    return row.trial->throughput > 0 ? 1000 / row.trial->throughput : 0;
  };
  const double most = ms_of(std::ranges::max(rows, {}, ms_of));
  std::string html = R"(<h2>Time for a sample: <span class="key wait"></span>waiting for data)"
                     R"(<span class="key compute"></span>computing</h2><div class="plot">)";
  for (const auto& row : rows) {
    const double wait = ms_of(row) * row.trial->data_wait_frac;
    const double compute = ms_of(row) - wait;
    html += plotted(row, bar("wait", wait / most) + bar("compute", compute / most),
                    fmt::format("{:.3f} + {:.3f} ms", wait, compute));
  }
  return html + "</div>\n";
}

std::string table_row(const Cells& cells, const char* tag, bool best) {
  std::string html = best ? R"(<tr class="winner">)" : "<tr>";
  for (std::size_t column = 0; column < kColumns; ++column) {
    html += fmt::format("<{0}{1}>{2}</{0}>", tag, is_numeric(column) ? R"( class="number")" : "",
                        escaped(cells[column]));
  }
  return html + "</tr>\n";
}

}  // namespace

std::string LoaderReport::to_html() const {
  const auto rows = rows_of(*this);
  auto html = fmt::format(
      "{0}<title>Input pipeline of {1}</title></head><body>\n<h1>Input pipeline of {1}</h1>\n"
      "<p>{2}</p>\n<p>The plain loader is {3}.</p>\n<ul>\n",
      kHead, escaped(name), escaped(description), escaped(baseline.diagnosis()));
  for (const auto& line : conclusions_of(*this)) {
    html += "<li>" + escaped(line) + "</li>\n";
  }
  html += "</ul>\n" + throughput_plot(rows) + wait_plot(rows);
  html += "<h2>Trials</h2>\n<div class=\"scroll\"><table>\n" + table_row(headings(), "th", false);
  for (const auto& row : rows) {
    html += table_row(row.cells, "td", row.best);
  }
  return html + "</table></div>\n</body></html>\n";
}

}  // namespace autotrainer
