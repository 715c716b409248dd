#pragma once

// Declares the tables that map a channel's levels to new ones.

#include <array>
#include <cstdint>

#include "autotrainer/image/transforms.h"

namespace autotrainer::image {

using Histogram = std::array<std::int64_t, 256>;
using LevelTable = std::array<std::uint8_t, 256>;

constexpr bool needs_histogram(Adjustment kind) {
  return kind == Adjustment::autocontrast || kind == Adjustment::equalize;
}

/// Returns the table of posterize, or of an adjustment that follows it in the enumeration.
LevelTable table_for(const Adjust& adjust, const Histogram& histogram);

}  // namespace autotrainer::image
