// Builds the parts that all of our web pages share. The bars of plots are plain boxes, so they
// reflow and print.

#include "search/page.h"

#include "base/format.h"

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
svg { width: 100%; height: 12rem; border-left: 1px solid #888; border-bottom: 1px solid #888; }
polyline { fill: none; stroke: var(--compute); stroke-width: 2; vector-effect: non-scaling-stroke; }
.ends { display: flex; justify-content: space-between; }
</style>
)";

}  // namespace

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

std::string page_start(std::string_view title) {
  return fmt::format("{0}<title>{1}</title></head><body>\n<h1>{1}</h1>\n", kHead, escaped(title));
}

std::string bullet_list(const std::vector<std::string>& lines) {
  std::string html = "<ul>\n";
  for (const auto& line : lines) {
    html += "<li>" + escaped(line) + "</li>\n";
  }
  return html + "</ul>\n";
}

std::string plot_row(std::string_view label, const std::string& bars, std::string_view value,
                     bool is_winner) {
  return fmt::format(
      R"(<div class="{}">{}</div><div class="track">{}</div><div class="number">{}</div>)"
      "\n",
      is_winner ? "winner" : "", escaped(label), bars, escaped(value));
}

}  // namespace autotrainer
