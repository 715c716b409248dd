// Makes the tables of the adjustments that treat each level on its own.

#include "image/levels.h"

#include <algorithm>
#include <numeric>

#include "image/picture.h"

namespace autotrainer::image {
namespace {

LevelTable table_of(auto new_level) {
  LevelTable table{};
  for (int level = 0; level < 256; ++level) {
    table[level] = static_cast<std::uint8_t>(std::clamp<std::int64_t>(new_level(level), 0, 255));
  }
  return table;
}

Span used_levels(const Histogram& histogram) {
  Span used{.begin = 255};
  for (int level = 0; level < 256; ++level) {
    if (histogram[level] > 0) {
      used = {.begin = std::min(used.begin, level), .end = level + 1};
    }
  }
  return used;
}

LevelTable stretching(const Histogram& histogram) {
  const auto used = used_levels(histogram);
  const int spread = used.length() - 1;
  return table_of(
      [&](int level) { return spread > 0 ? (level - used.begin) * 255 / spread : level; });
}

LevelTable equalizing(const Histogram& histogram) {
  Histogram below{};
  std::exclusive_scan(histogram.begin(), histogram.end(), below.begin(), std::int64_t{0});
  const auto step = below[used_levels(histogram).end - 1] / 255;
  return table_of([&](int level) { return step > 0 ? (below[level] + (step / 2)) / step : level; });
}

}  // namespace

LevelTable table_for(const Adjust& adjust, const Histogram& histogram) {
  const auto amount = static_cast<int>(adjust.amount);
  switch (adjust.kind) {
    case Adjustment::posterize:
      return table_of([&](int level) { return level & (0xFF00 >> amount); });
    case Adjustment::solarize:
      return table_of([&](int level) { return level < adjust.amount ? level : 255 - level; });
    case Adjustment::solarize_add:
      return table_of([&](int level) { return level < 128 ? level + amount : level; });
    case Adjustment::autocontrast:
      return stretching(histogram);
    case Adjustment::equalize:
      return equalizing(histogram);
    default:
      return table_of([](int level) { return 255 - level; });
  }
}

}  // namespace autotrainer::image
