// Validates the image pipeline's options and the parameters of each transform.

#include "autotrainer/image/options.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>
#include <sstream>
#include <string>

#include "base/errors.h"
#include "base/text.h"
#include "image/form.h"

namespace autotrainer::image {
namespace {

std::string text_of(double number) { return (std::ostringstream() << number).str(); }

void check_size(const std::string& name, Size size) {
  require(size.height > 0 && size.width > 0, name + " needs a height and a width of 1 or more.");
}

/// Checks that the range lies from `least` to `most`. No parameter has a use for more than a
/// million.
void check_range(const std::string& name, const std::optional<Range>& range, double least = -1e6,
                 double most = 1e6) {
  const bool is_valid =
      !range || ((*range)[0] >= least && (*range)[0] <= (*range)[1] && (*range)[1] <= most);
  if (!is_valid) {
    throw std::invalid_argument(name + " is no range within " + text_of(least) + " to " +
                                text_of(most) + ". Give {least, most}.");
  }
}

void check_number(const std::string& name, double value, double least = -1e6, double most = 1e6) {
  if (std::isnan(value) || value < least || value > most) {
    throw std::invalid_argument(name + " is " + text_of(value) + ". Give a number from " +
                                text_of(least) + " to " + text_of(most) + ".");
  }
}

void check_numbers(const std::string& name, std::span<const double> values) {
  require(!values.empty(), name + " has no values. Give one, or one for each channel.");
  require(std::ranges::all_of(values, [](double value) { return std::abs(value) < 1e30; }),
          name + " is NaN or infinite. Give finite numbers.");
}

void check_probability(const std::string& name, double p) { check_number(name + "'s p", p, 0, 1); }

constexpr double kLeastPositive = 1e-6;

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

void check(const Crop& crop) {
  check_size("A window", crop.size);
  require(crop.top >= 0 && crop.left >= 0, "A window's top or left is negative. Give 0 or more.");
}

void check(const Pad& pad) {
  require(std::ranges::min(pad.padding) >= 0, "Pad's padding is negative. Give 0 or more.");
}

void check(const RandomResizedCrop& crop) {
  check_size("RandomResizedCrop", crop.size);
  const auto most = std::numeric_limits<float>::max();
  check_range("RandomResizedCrop's scale", crop.scale, 0, most);
  check_range("RandomResizedCrop's ratio", crop.ratio, std::numeric_limits<float>::min(), most);
}

void check(const RandomHorizontalFlip& flip) { check_probability("A flip", flip.p); }
void check(const RandomVerticalFlip& flip) { check_probability("A flip", flip.p); }

void check(const Sampling& sampling) {
  require(sampling.filter != Filter::lanczos, "A warp has no Lanczos filter. Give another.");
}

void check_center(const std::optional<std::array<double, 2>>& center) {
  for (const double coordinate : center.value_or(std::array{0.0, 0.0})) {
    check_number("A coordinate of the center", coordinate);
  }
}

void check(const Affine& affine) {
  check_numbers("Affine's matrix", affine.matrix);
  check(affine.sampling);
}

void check(const RandomRotation& rotation) {
  check_range("RandomRotation's degrees", rotation.degrees);
  require(!rotation.expand || !rotation.center,
          "RandomRotation expands only around the image's middle. Leave out the center.");
  check_center(rotation.center);
  check(rotation.sampling);
}

void check(const RandomAffine& affine) {
  check_range("RandomAffine's degrees", affine.degrees);
  for (const double fraction : affine.translate.value_or(std::array{0.0, 0.0})) {
    check_number("RandomAffine's translate", fraction, 0, 1);
  }
  check_range("RandomAffine's scale", affine.scale, kLeastPositive);
  check_range("RandomAffine's shear", affine.shear_x);
  check_range("RandomAffine's shear", affine.shear_y);
  check_center(affine.center);
  check(affine.sampling);
}

void check(const RandomPerspective& perspective) {
  check_number("RandomPerspective's distortion_scale", perspective.distortion_scale, 0, 1);
  check_probability("RandomPerspective", perspective.p);
  check(perspective.sampling);
}

void check(const Adjust& adjust) {
  if (adjust.kind == Adjustment::hue) {
    check_number("The shift of hue", adjust.amount, -0.5, 0.5);
  } else if (adjust.kind == Adjustment::posterize) {
    check_number("The number of bits", adjust.amount, 0, 8);
  } else {
    check_number("An adjustment's amount", adjust.amount, 0);
  }
}

void check(const ColorJitter& jitter) {
  check_range("ColorJitter's brightness", jitter.brightness, 0);
  check_range("ColorJitter's contrast", jitter.contrast, 0);
  check_range("ColorJitter's saturation", jitter.saturation, 0);
  check_range("ColorJitter's hue", jitter.hue, -0.5, 0.5);
}

void check(const Grayscale& grey) {
  require(grey.channels == 1 || grey.channels == 3,
          "Grayscale makes 1 or 3 channels. Give either.");
}

void check(const RandomGrayscale& grey) { check_probability("RandomGrayscale", grey.p); }

void check(const GaussianBlur& blur) {
  require(blur.kernel_size.height % 2 == 1 && blur.kernel_size.width % 2 == 1,
          "GaussianBlur's kernel_size is not odd and positive. Give 3, 5 or the like.");
  check_range("GaussianBlur's sigma", blur.sigma, kLeastPositive);
}

void check(const RandAugment& augment) {
  check_number("RandAugment's num_ops", augment.num_ops, 0, 1000);
  check_number("RandAugment's num_magnitude_bins", augment.num_magnitude_bins, 2);
  check_number("RandAugment's magnitude", augment.magnitude, 0, augment.num_magnitude_bins - 1);
  check(augment.sampling);
}

void check(const TrivialAugmentWide& augment) {
  check_number("TrivialAugmentWide's num_magnitude_bins", augment.num_magnitude_bins, 2);
  check(augment.sampling);
}

void check(const AutoAugment& augment) {
  require(!augment.policy.empty(), "AutoAugment's policy is empty. Give imagenet_policy(), say.");
  for (const auto& pair : augment.policy) {
    for (const auto& step : pair) {
      check_probability("A policy step", step.p);
      check_number("A policy step's magnitude", step.magnitude, 0, 9);
    }
  }
  check(augment.sampling);
}

void check(const ToTensor& /*given*/) {}
void check(const ToImage& /*given*/) {}

void check(const Normalize& normalize) {
  check_numbers("mean", normalize.mean);
  check_numbers("std", normalize.std);
  require(std::ranges::count(normalize.std, 0) == 0, "std is 0, and cannot be divided by.");
}

void check(const RandomErasing& erasing) {
  check_probability("RandomErasing", erasing.p);
  check_range("RandomErasing's scale", erasing.scale, 0, 1);
  check_range("RandomErasing's ratio", erasing.ratio, kLeastPositive);
  check_numbers("RandomErasing's value", erasing.value);
}

void check(const std::vector<Transform>& transforms) {
  for (const auto& transform : transforms) {
    validate(transform);
  }
}

void check(const RandomApply& apply) {
  check_probability("RandomApply", apply.p);
  check(apply.transforms);
}

void check(const RandomChoice& choice) {
  const auto& weights = choice.weights;
  require(!choice.choices.empty(), "RandomChoice has nothing to choose from. Give transforms.");
  require(weights.empty() || (weights.size() == choice.choices.size() &&
                              std::ranges::min(weights) >= 0 && std::ranges::max(weights) > 0),
          "RandomChoice needs a weight of 0 or more for each choice, and one above 0.");
  for (const double weight : weights) {
    check_number("A weight of RandomChoice", weight, 0, 1e30);
  }
  for (const auto& transforms : choice.choices) {
    check(transforms);
  }
}

void check(const RandomOrder& order) {
  for (const auto& transforms : order.parts) {
    check(transforms);
  }
}

template <typename... Kinds>
bool is_one_of(const Transform& transform) {
  return (std::holds_alternative<Kinds>(transform) || ...);
}

}  // namespace

void validate(const Transform& transform) {
  std::visit([](const auto& kind) { check(kind); }, transform);
}

bool is_random(const Transform& transform) {
  return !is_one_of<Resize, CenterCrop, Crop, Pad, Affine, Adjust, Grayscale, ToTensor, ToImage,
                    Normalize>(transform);
}

void validate(const Options& options, int channels) {
  require(channels == 1 || channels == 3, "The images have " + count_of(channels, "channel") +
                                              ". Give grey or RGB ones, with the channel last.");
  Form form{.channels = channels};
  for (const auto& transform : transforms_to_tensor(options, channels)) {
    validate(transform);
    form = form_after(transform, form);
  }
  require(options.threads.value_or(0) >= 0, "threads is negative. Give 0 or more.");
  require(options.pixel_limit > 0, "pixel_limit is not positive. Give 1 or more.");
}

}  // namespace autotrainer::image
