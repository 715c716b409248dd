// Draws the random parameters of an image's transforms, and reduces its crops, pads, flips and
// resizes to maps from output positions to input positions.

#include "image/geometry.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <stdexcept>
#include <string>

#include "image/random_numbers.h"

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

class Planner {
 public:
  Planner(Size source, std::uint64_t seed, std::int64_t pixel_limit)
      : dice_(seed), pixel_limit_(pixel_limit) {
    check_limit("it has ", source.height, source.width);
    begin_stage(source);
  }

  Geometry finish() && { return std::move(geometry_); }

  void operator()(const RandomHorizontalFlip& flip) { flip_with(flip.p, stage().columns); }
  void operator()(const RandomVerticalFlip& flip) { flip_with(flip.p, stage().rows); }

  void operator()(const Resize& given) {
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

  void operator()(const CenterCrop& given) {
    const std::int64_t rows = std::max(0, given.size.height - size().height);
    const std::int64_t columns = std::max(0, given.size.width - size().width);
    pad({columns / 2, rows / 2, (columns + 1) / 2, (rows + 1) / 2}, Padding::constant, 0);
    const auto middle = [](int spare) { return static_cast<int>(rounded(spare / 2.0)); };
    crop(middle(size().height - given.size.height), middle(size().width - given.size.width),
         given.size);
  }

  void operator()(const RandomCrop& given) {
    Margins margins;
    std::ranges::copy(given.padding, margins.begin());
    const auto add_deficit = [&](int have, int need, int axis) {
      const auto deficit =
          std::max<std::int64_t>(0, need - margins[axis] - margins[axis + 2] - have);
      margins[axis] += deficit;
      margins[axis + 2] += deficit;
    };
    if (given.pad_if_needed) {
      add_deficit(size().width, given.size.width, 0);
      add_deficit(size().height, given.size.height, 1);
    }
    pad(margins, given.padding_mode, pixel_of(given.fill[0], given.fill[1], given.fill[2]));
    const auto [height, width] = size();
    if (height < given.size.height || width < given.size.width) {
      throw std::runtime_error("RandomCrop takes " + describe(given.size.height, given.size.width) +
                               " pixels from only " + describe(height, width) +
                               ". Resize it first, or set pad_if_needed");
    }
    const int top = dice_.up_to(height - given.size.height);
    crop(top, dice_.up_to(width - given.size.width), given.size);
  }

  void operator()(const RandomResizedCrop& given) {
    if (!crop_at_random(given)) {
      crop_to_nearest_ratio(given.ratio);
    }
    resize(given.size.height, given.size.width, given.filter);
  }

 private:
  using Margins = std::array<std::int64_t, 4>;

  Stage& stage() { return geometry_.stages.back(); }
  Size size() { return stage().mapped(); }

  void check_limit(const char* verb, std::int64_t height, std::int64_t width) const {
    // This bound keeps all index arithmetic within an int.
    constexpr std::int64_t kLongestSide = 1 << 24;
    if (height < 1 || width < 1) {
      throw std::runtime_error(verb + describe(height, width) + " pixels. Remove it");
    }
    if (std::max(height, width) > kLongestSide || height * width > pixel_limit_) {
      throw std::length_error(verb + describe(height, width) + " pixels, and the limit is " +
                              std::to_string(pixel_limit_) + " in all and " +
                              std::to_string(kLongestSide) +
                              " a side. Shrink or remove it, or raise the limit");
    }
  }

  void begin_stage(Size input) {
    auto& next = geometry_.stages.emplace_back();
    for (auto [map, length] : {std::pair(&next.rows, input.height), {&next.columns, input.width}}) {
      map->resize(length);
      std::iota(map->begin(), map->end(), 0);
    }
  }

  void flip_with(double p, AxisMap& map) {
    if (dice_.unit() < p) {
      std::ranges::reverse(map);
    }
  }

  void crop(int top, int left, Size kept) {
    const auto cut = [](AxisMap& map, int first, int length) {
      map.resize(first + length);
      map.erase(map.begin(), map.begin() + first);
    };
    cut(stage().rows, top, kept.height);
    cut(stage().columns, left, kept.width);
  }

  void pad(const Margins& margins, Padding mode, Pixel fill) {
    if (margins == Margins{}) {
      return;
    }
    const auto [left, top, right, bottom] = margins;
    check_limit("padding would give it ", top + size().height + bottom,
                left + size().width + right);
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

  void resize(std::int64_t height, std::int64_t width, Filter filter) {
    constexpr auto kVerb = "resizing would give it ";
    check_limit(kVerb, height, width);
    check_limit(kVerb, size().height, width);  // This is the size between the two passes.
    const Size target{.height = static_cast<int>(height), .width = static_cast<int>(width)};
    if (target != size()) {
      stage().resized = target;
      stage().filter = filter;
      begin_stage(target);
    }
  }

  bool crop_at_random(const RandomResizedCrop& given) {
    constexpr int kTries = 10;
    const auto [height, width] = size();
    for (int attempt = 0; attempt < kTries; ++attempt) {
      const double area = dice_.between(given.scale[0], given.scale[1]) * height * width;
      const double ratio =
          std::exp(dice_.between(std::log(given.ratio[0]), std::log(given.ratio[1])));
      const double columns = rounded(std::sqrt(area * ratio));
      const double rows = rounded(std::sqrt(area / ratio));
      if (columns > 0 && columns <= width && rows > 0 && rows <= height) {
        const Size kept{.height = static_cast<int>(rows), .width = static_cast<int>(columns)};
        const int top = dice_.up_to(height - kept.height);
        crop(top, dice_.up_to(width - kept.width), kept);
        return true;
      }
    }
    return false;
  }

  void crop_to_nearest_ratio(const std::array<double, 2>& allowed) {
    const auto [height, width] = size();
    const auto fitting = [](double length, int most) {
      return static_cast<int>(std::clamp<double>(rounded(length), 1, most));
    };
    const Size kept{.height = fitting(width / allowed[0], height),
                    .width = fitting(height * allowed[1], width)};
    crop((height - kept.height) / 2, (width - kept.width) / 2, kept);
  }

  Geometry geometry_;
  RandomNumbers dice_;
  std::int64_t pixel_limit_;
};

}  // namespace

Geometry draw_geometry(Size source, std::span<const Transform> transforms, std::uint64_t seed,
                       std::int64_t pixel_limit) {
  Planner planner(source, seed, pixel_limit);
  for (const auto& transform : transforms) {
    std::visit(planner, transform);
  }
  return std::move(planner).finish();
}

}  // namespace autotrainer::image
