// Renders the loader search's report as a web page.

#include <algorithm>

#include "base/format.h"
#include "search/loader_report.h"
#include "search/loader_table.h"
#include "search/page.h"

namespace autotrainer {
namespace {

std::string plotted(const Row& row, const std::string& bars, const std::string& value) {
  return plot_row(row.cells[0], bars, row.trial->throughput > 0 ? value : row.cells[1], row.best);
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
  auto html = page_start("Input pipeline of " + name) +
              fmt::format("<p>{}</p>\n<p>The plain loader is {}.</p>\n", escaped(description),
                          escaped(baseline.diagnosis()));
  html += bullet_list(conclusions_of(*this)) + throughput_plot(rows) + wait_plot(rows);
  html += "<h2>Trials</h2>\n<div class=\"scroll\"><table>\n" + table_row(headings(), "th", false);
  for (const auto& row : rows) {
    html += table_row(row.cells, "td", row.best);
  }
  return html + "</table></div>\n</body></html>\n";
}

}  // namespace autotrainer
