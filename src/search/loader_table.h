#pragma once

// Declares the table and conclusions that every format of the loader search's report shows. They
// are plain text, which each format escapes in its own way.

#include <array>
#include <string>
#include <vector>

#include "search/loader_report.h"

namespace autotrainer {

inline constexpr std::size_t kColumns = 10;
using Cells = std::array<std::string, kColumns>;

/// Returns whether a column holds numbers, as all do but the first two and the last.
constexpr bool is_numeric(std::size_t column) { return column >= 2 && column + 1 < kColumns; }

struct Row {
  const LoaderTrial* trial;
  Cells cells;
  bool best;
};

Cells headings();
std::vector<Row> rows_of(const LoaderReport& report);
/// Returns lines that name the winner and say what the user must know before using it.
std::vector<std::string> conclusions_of(const LoaderReport& report);

}  // namespace autotrainer
