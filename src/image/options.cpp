// Validates the image pipeline's options and the parameters of each transform.

#include "autotrainer/image/options.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "base/errors.h"
#include "base/text.h"

namespace autotrainer::image {
namespace {

void check_size(const std::string& name, Size size) {
  require(size.height > 0 && size.width > 0, name + " needs a height and a width of 1 or more.");
}

void check_range(const std::string& name, const std::array<double, 2>& range, bool from_zero) {
  require(
      (from_zero ? range[0] >= 0 : range[0] > 0) && range[0] <= range[1] && std::isfinite(range[1]),
      "RandomResizedCrop's " + name + " is no range of positive numbers. Give {least, most}.");
}

void check_probability(double p) {
  require(p >= 0 && p <= 1, "A flip's p is " + std::to_string(p) + ". Give one from 0 to 1.");
}

void check(const Resize& resize) {
  const bool keeps_ratio = resize.shorter != 0 || resize.longest != 0;
  require(keeps_ratio == (resize.size == Size{}) && resize.shorter >= 0 && resize.longest >= 0,
          "Resize needs either a size, or a positive shorter or longest side.");
  if (!keeps_ratio) {
    check_size("Resize", resize.size);
  }
  require(resize.longest == 0 || resize.longest > resize.shorter,
          "Resize's longest side must be greater than its shorter one.");
}

void check(const CenterCrop& crop) { check_size("CenterCrop", crop.size); }

void check(const RandomCrop& crop) {
  check_size("RandomCrop", crop.size);
  require(std::ranges::min(crop.padding) >= 0, "RandomCrop's padding is negative. Give 0 or more.");
}

void check(const RandomResizedCrop& crop) {
  check_size("RandomResizedCrop", crop.size);
  check_range("scale", crop.scale, true);
  check_range("ratio", crop.ratio, false);
}

void check(const RandomHorizontalFlip& flip) { check_probability(flip.p); }
void check(const RandomVerticalFlip& flip) { check_probability(flip.p); }

void check_per_channel(const std::string& name, const std::vector<double>& values, int channels) {
  require(values.size() == 1 || std::ssize(values) == channels,
          name + " has " + count_of(std::ssize(values), "value") + " for images of " +
              count_of(channels, "channel") + ". Give one, or one for each channel.");
  require(std::ranges::all_of(values, [](double value) { return std::isfinite(value); }),
          name + " is NaN or infinite. Give finite numbers.");
}

}  // namespace

void validate(const Transform& transform) {
  std::visit([](const auto& kind) { check(kind); }, transform);
}

bool is_random(const Transform& transform) {
  return !std::holds_alternative<Resize>(transform) &&
         !std::holds_alternative<CenterCrop>(transform);
}

void validate(const Options& options, int channels) {
  require(channels == 1 || channels == 3, "The images have " + count_of(channels, "channel") +
                                              ". Give grey or RGB ones, with the channel last.");
  for (const auto& transform : options.transforms) {
    validate(transform);
  }
  check_per_channel("mean", options.mean, channels);
  check_per_channel("std", options.std, channels);
  require(std::ranges::count(options.std, 0) == 0, "std is 0, and cannot be divided by.");
  require(options.values != Values::bytes ||
              (options.mean == std::vector{0.0} && options.std == std::vector{1.0}),
          "Bytes cannot be normalized. Leave out mean and std, or ask for floats.");
  require(options.threads.value_or(0) >= 0, "threads is negative. Give 0 or more.");
  require(options.pixel_limit > 0, "pixel_limit is not positive. Give 1 or more.");
}

}  // namespace autotrainer::image
