// Draws the random parameters of an image's transforms, and reduces its crops, pads, flips and
// resizes to maps from output positions to input positions.

#include "image/geometry.h"

#include <algorithm>
#include <climits>
#include <cmath>
#include <numeric>
#include <stdexcept>
#include <string>

namespace autotrainer::image {
namespace {

std::string describe(std::int64_t height, std::int64_t width) {
  return std::to_string(width) + "x" + std::to_string(height);
}

/// Rounds halves to the even neighbour, as Python does.
double rounded(double value) { return std::nearbyint(value); }

/// Returns the position from which a padded position outside `0..length` takes its pixel.
int folded(int position, int length, Padding mode) {
  if (mode == Padding::edge || length == 1) {
    return std::clamp(position, 0, length - 1);
  }
  const int repeats_edge = mode == Padding::symmetric ? 1 : 0;
  const int period = 2 * (length - 1 + repeats_edge);
  const int phase = ((position % period) + period) % period;
  return phase < length ? phase : period - phase - repeats_edge;
}

}  // namespace

Span read_by(std::span<const int> map) {
  Span span{.begin = INT_MAX, .end = 1};
  for (const int position : map) {
    span.begin = std::min(span.begin, position < 0 ? INT_MAX : position);
    span.end = std::max(span.end, position + 1);
  }
  span.begin = std::min(span.begin, span.end - 1);
  return span;
}

void check_pixel_limit(const char* verb, std::int64_t height, std::int64_t width,
                       std::int64_t pixel_limit) {
  // This bound keeps all index arithmetic within an int.
  constexpr std::int64_t kLongestSide = 1 << 24;
  if (height < 1 || width < 1) {
    throw std::runtime_error(verb + describe(height, width) + " pixels. Remove it");
  }
  if (std::max(height, width) > kLongestSide || height * width > pixel_limit) {
    throw std::length_error(verb + describe(height, width) + " pixels, and the limit is " +
                            std::to_string(pixel_limit) + " in all and " +
                            std::to_string(kLongestSide) +
                            " a side. Shrink or remove it, or raise the limit");
  }
}

void check_within(const Crop& window, Size size) {
  if (window.size.height > size.height - window.top ||
      window.size.width > size.width - window.left) {
    throw std::runtime_error("a window of " + describe(window.size.height, window.size.width) +
                             " pixels reaches beyond its " + describe(size.height, size.width) +
                             ". Resize or pad it first");
  }
}

std::array<double, 2> draw_sides(double area, const Range& scale, const Range& ratio, Dice& dice) {
  const auto log_of = [](double value) { return std::log(static_cast<float>(value)); };
  const double share = area * dice.between(scale[0], scale[1]);
  const double aspect = std::exp(dice.between(log_of(ratio[0]), log_of(ratio[1])));
  return {rounded(std::sqrt(share * aspect)), rounded(std::sqrt(share / aspect))};
}

GeometryBuilder::GeometryBuilder(Size source, std::int64_t pixel_limit)
    : pixel_limit_(pixel_limit) {
  begin_stage(source);
}

void GeometryBuilder::add(const RandomHorizontalFlip& given, Dice& dice) {
  if (dice.chance(given.p)) {
    std::ranges::reverse(stage().columns);
  }
}

void GeometryBuilder::add(const RandomVerticalFlip& given, Dice& dice) {
  if (dice.chance(given.p)) {
    std::ranges::reverse(stage().rows);
  }
}

void GeometryBuilder::add(const Resize& given, Dice& /*dice*/) {
  if (given.size != Size{}) {
    resize(given.size.height, given.size.width, given.filter);
    return;
  }
  const auto [height, width] = size();
  const std::int64_t narrow = std::min(height, width);
  const std::int64_t wide = std::max(height, width);
  std::int64_t shorter = given.shorter > 0 ? given.shorter : given.longest * narrow / wide;
  std::int64_t longer = given.shorter > 0 ? shorter * wide / narrow : given.longest;
  if (given.longest > 0 && longer > given.longest) {
    shorter = given.longest * shorter / longer;
    longer = given.longest;
  }
  width <= height ? resize(longer, shorter, given.filter) : resize(shorter, longer, given.filter);
}

void GeometryBuilder::add(const CenterCrop& given, Dice& /*dice*/) {
  const std::int64_t rows = std::max(0, given.size.height - size().height);
  const std::int64_t columns = std::max(0, given.size.width - size().width);
  pad({columns / 2, rows / 2, (columns + 1) / 2, (rows + 1) / 2}, Padding::constant, 0);
  const auto middle = [](int spare) { return static_cast<int>(rounded(spare / 2.0)); };
  crop(middle(size().height - given.size.height), middle(size().width - given.size.width),
       given.size);
}

void GeometryBuilder::add(const Crop& given, Dice& /*dice*/) {
  check_within(given, size());
  crop(given.top, given.left, given.size);
}

void GeometryBuilder::add(const Pad& given, Dice& /*dice*/) {
  const auto [left, top, right, bottom] = given.padding;
  pad({left, top, right, bottom}, given.padding_mode, pixel_of(given.fill));
}

void GeometryBuilder::add(const RandomCrop& given, Dice& dice) {
  Margins margins;
  std::ranges::copy(given.padding, margins.begin());
  const auto add_deficit = [&](int have, int need, int axis) {
    const auto deficit = std::max<std::int64_t>(0, need - margins[axis] - margins[axis + 2] - have);
    margins[axis] += deficit;
    margins[axis + 2] += deficit;
  };
  if (given.pad_if_needed) {
    add_deficit(size().width, given.size.width, 0);
    add_deficit(size().height, given.size.height, 1);
  }
  pad(margins, given.padding_mode, pixel_of(given.fill));
  const auto [height, width] = size();
  if (height < given.size.height || width < given.size.width) {
    throw std::runtime_error("RandomCrop takes " + describe(given.size.height, given.size.width) +
                             " pixels from only " + describe(height, width) +
                             ". Resize it first, or set pad_if_needed");
  }
  const bool draws_both = !dice.is_v2 && size() != given.size;
  const auto offset = [&](int spare) { return spare > 0 || draws_both ? dice.up_to(spare) : 0; };
  const int top = offset(height - given.size.height);
  crop(top, offset(width - given.size.width), given.size);
}

void GeometryBuilder::add(const RandomResizedCrop& given, Dice& dice) {
  constexpr int kTries = 10;
  const auto [height, width] = size();
  int attempt = 0;
  for (; attempt < kTries; ++attempt) {
    const auto [columns, rows] = draw_sides(1.0 * height * width, given.scale, given.ratio, dice);
    if (columns > 0 && columns <= width && rows > 0 && rows <= height) {
      const Size kept{.height = static_cast<int>(rows), .width = static_cast<int>(columns)};
      const int top = dice.up_to(height - kept.height);
      crop(top, dice.up_to(width - kept.width), kept);
      break;
    }
  }
  if (attempt == kTries) {
    crop_to_nearest_ratio(given.ratio);
  }
  resize(given.size.height, given.size.width, given.filter);
}

void GeometryBuilder::begin_stage(Size input) {
  auto& next = geometry_.stages.emplace_back();
  for (auto [map, length] : {std::pair(&next.rows, input.height), {&next.columns, input.width}}) {
    map->resize(length);
    std::iota(map->begin(), map->end(), 0);
  }
}

void GeometryBuilder::crop(int top, int left, Size kept) {
  const auto cut = [](AxisMap& map, int first, int length) {
    map.resize(first + length);
    map.erase(map.begin(), map.begin() + first);
  };
  cut(stage().rows, top, kept.height);
  cut(stage().columns, left, kept.width);
}

void GeometryBuilder::pad(const Margins& margins, Padding mode, Pixel fill) {
  if (margins == Margins{}) {
    return;
  }
  const auto [left, top, right, bottom] = margins;
  check_pixel_limit("padding would give it ", top + size().height + bottom,
                    left + size().width + right, pixel_limit_);
  geometry_.fills.push_back(fill);
  const int fill_code = -static_cast<int>(geometry_.fills.size());
  const auto widen = [&](AxisMap& map, std::int64_t before, std::int64_t after) {
    const auto length = static_cast<int>(map.size());
    AxisMap wider(before + length + after, fill_code);
    std::ranges::copy(map, wider.begin() + before);
    for (int i = 0; mode != Padding::constant && i < std::ssize(wider); ++i) {
      wider[i] = map[folded(i - static_cast<int>(before), length, mode)];
    }
    map = std::move(wider);
  };
  widen(stage().rows, top, bottom);
  widen(stage().columns, left, right);
}

void GeometryBuilder::resize(std::int64_t height, std::int64_t width, Filter filter) {
  constexpr auto kVerb = "resizing would give it ";
  check_pixel_limit(kVerb, height, width, pixel_limit_);
  // This is the size between the two passes.
  check_pixel_limit(kVerb, size().height, width, pixel_limit_);
  const Size target{.height = static_cast<int>(height), .width = static_cast<int>(width)};
  if (target != size()) {
    stage().resized = target;
    stage().filter = filter;
    stage().always_across_first = always_across_first;
    begin_stage(target);
  }
}

void GeometryBuilder::crop_to_nearest_ratio(const Range& allowed) {
  const auto [height, width] = size();
  const auto fitting = [](double length, int most) {
    return static_cast<int>(std::clamp<double>(rounded(length), 1, most));
  };
  const Size kept{.height = fitting(width / allowed[0], height),
                  .width = fitting(height * allowed[1], width)};
  crop((height - kept.height) / 2, (width - kept.width) / 2, kept);
}

}  // namespace autotrainer::image
