#pragma once

// The parts that all of our web pages share. Every argument is text, unless it is said to be HTML.

#include <string>
#include <string_view>
#include <vector>

namespace autotrainer {

std::string escaped(std::string_view text);
/// Returns a page up to and including its heading.
std::string page_start(std::string_view title);
std::string bullet_list(const std::vector<std::string>& lines);
/// Returns a bar in the colour of the style `kind`, which fills `share` of its track.
std::string bar(const char* kind, double share);
/// Returns a row of a `<div class="plot">`. `bars` is HTML.
std::string plot_row(std::string_view label, const std::string& bars, std::string_view value,
                     bool is_winner);

}  // namespace autotrainer
