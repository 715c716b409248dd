#pragma once

// What every form of a loader report says, as plain text that each then escapes in its own way.

#include <array>
#include <string>
#include <vector>

#include "search/loader_report.h"

namespace autotrainer {

inline constexpr std::size_t kColumns = 10;
using Cells = std::array<std::string, kColumns>;

/// The columns between these two hold numbers.
constexpr bool is_numeric(std::size_t column) { return column >= 2 && column + 1 < kColumns; }

struct Row {
  const LoaderTrial* trial;
  Cells cells;
  bool best;
};

Cells headings();
std::vector<Row> rows_of(const LoaderReport& report);
/// The winner, and what the user must know before using it.
std::vector<std::string> conclusions_of(const LoaderReport& report);

}  // namespace autotrainer
