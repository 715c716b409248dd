// Draws the steps of RandAugment, TrivialAugmentWide and AutoAugment, with torchvision's
// magnitudes.

#include "image/augmentations.h"

#include <cmath>
#include <numbers>
#include <utility>

namespace autotrainer::image {
namespace {

/// The largest magnitude of each family of steps.
struct Strongest {
  double shear;
  double shift_x;
  double shift_y;
  double degrees;
  double factor;
  int lost_bits;
};

constexpr Strongest kWide{
    .shear = 0.99, .shift_x = 32, .shift_y = 32, .degrees = 135, .factor = 0.99, .lost_bits = 6};

Strongest usual_for(Size size) {
  constexpr double kShare = 150.0 / 331;
  return {.shear = 0.3,
          .shift_x = kShare * size.width,
          .shift_y = kShare * size.height,
          .degrees = 30,
          .factor = 0.9,
          .lost_bits = 4};
}

bool has_sign(Augmentation kind) {
  return kind >= Augmentation::shear_x && kind <= Augmentation::sharpness;
}

bool has_magnitude(Augmentation kind) {
  return kind >= Augmentation::shear_x && kind <= Augmentation::solarize;
}

/// One of `count` evenly spaced magnitudes.
struct Bin {
  int number;
  int count;

  /// Rounds as `torch.linspace` does, since shifts and thresholds are then cut to whole numbers.
  double between(double first, double last) const {
    const auto from = static_cast<float>(first);
    const auto to = static_cast<float>(last);
    const float step = (to - from) / static_cast<float>(count - 1);
    return number < count / 2 ? std::fma(step, static_cast<float>(number), from)
                              : std::fma(-step, static_cast<float>(count - 1 - number), to);
  }
};

class StepList {
 public:
  StepList(const Strongest& most, const Sampling& sampling, Kind kind, Size size, Dice& dice)
      : most_(most), sampling_(sampling), kind_(kind), size_(size), dice_(dice) {}

  Augmentations finish() && { return std::move(steps_); }

  Augmentation draw_kind() {
    return static_cast<Augmentation>(dice_.up_to(static_cast<int>(Augmentation::equalize)));
  }

  void add_with_any_sign(Augmentation kind, Bin bin) {
    add(kind, bin, has_sign(kind) && (dice_.is_v2 ? dice_.chance(0.5) : dice_.up_to(1) == 1));
  }

  void add(Augmentation kind, Bin bin, bool is_negative) {
    const auto up_to = [&](double most) { return bin.between(0, most) * (is_negative ? -1 : 1); };
    const auto slant = [&] { return std::atan(up_to(most_.shear)) * (180 / std::numbers::pi); };
    const auto enhance = [&](Adjustment what) { adjust(what, 1 + up_to(most_.factor)); };
    switch (kind) {
      case Augmentation::identity:
        return;
      case Augmentation::shear_x:
        return move({.shear = {slant(), 0}});
      case Augmentation::shear_y:
        return move({.shear = {0, slant()}});
      case Augmentation::translate_x:
        return move({.shift = {std::trunc(up_to(most_.shift_x)), 0}});
      case Augmentation::translate_y:
        return move({.shift = {0, std::trunc(up_to(most_.shift_y))}});
      case Augmentation::rotate:
        steps_.emplace_back(rotation_by(up_to(most_.degrees), {.sampling = sampling_}, size_));
        return;
      case Augmentation::brightness:
        return enhance(Adjustment::brightness);
      case Augmentation::color:
        return enhance(Adjustment::saturation);
      case Augmentation::contrast:
        return enhance(Adjustment::contrast);
      case Augmentation::sharpness:
        return enhance(Adjustment::sharpness);
      case Augmentation::posterize:
        return adjust(Adjustment::posterize, bits_for(bin));
      case Augmentation::solarize:
        return adjust(Adjustment::solarize, threshold_for(bin));
      case Augmentation::autocontrast:
        return adjust(Adjustment::autocontrast, 0);
      case Augmentation::equalize:
        return adjust(Adjustment::equalize, 0);
      case Augmentation::invert:
        return adjust(Adjustment::invert, 0);
    }
  }

 private:
  void adjust(Adjustment kind, double amount) {
    steps_.emplace_back(Adjust{.kind = kind, .amount = amount});
  }

  void move(const Motion& motion) { steps_.emplace_back(warp_of(motion, sampling_, size_)); }

  double bits_for(Bin bin) const {
    const auto bins_a_bit = static_cast<float>((bin.count - 1.0) / most_.lost_bits);
    return 8 - std::nearbyint(static_cast<float>(bin.number) / bins_a_bit);
  }

  double threshold_for(Bin bin) const {
    if (kind_ == Kind::floats) {
      return bin.between(1, 0);
    }
    return dice_.is_v2 ? 255 * bin.between(1, 0) : bin.between(255, 0);
  }

  Strongest most_;
  Sampling sampling_;
  Kind kind_;
  Size size_;
  Dice& dice_;
  Augmentations steps_;
};

}  // namespace

Augmentations draw_steps(const RandAugment& given, Kind kind, Size size, Dice& dice) {
  StepList steps(usual_for(size), given.sampling, kind, size, dice);
  for (int i = 0; i < given.num_ops; ++i) {
    steps.add_with_any_sign(steps.draw_kind(),
                            {.number = given.magnitude, .count = given.num_magnitude_bins});
  }
  return std::move(steps).finish();
}

Augmentations draw_steps(const TrivialAugmentWide& given, Kind kind, Size size, Dice& dice) {
  StepList steps(kWide, given.sampling, kind, size, dice);
  const auto chosen = steps.draw_kind();
  const int bins = given.num_magnitude_bins;
  steps.add_with_any_sign(
      chosen, {.number = has_magnitude(chosen) ? dice.up_to(bins - 1) : 0, .count = bins});
  return std::move(steps).finish();
}

Augmentations draw_steps(const AutoAugment& given, Kind kind, Size size, Dice& dice) {
  StepList steps(usual_for(size), given.sampling, kind, size, dice);
  const auto& pair = given.policy[dice.up_to(static_cast<int>(given.policy.size()) - 1)];
  const auto bin_of = [](auto& step) { return Bin{.number = step.magnitude, .count = 10}; };
  if (dice.is_v2) {
    for (const auto& step : pair) {
      if (dice.chance(step.p)) {
        steps.add_with_any_sign(step.kind, bin_of(step));
      }
    }
    return std::move(steps).finish();
  }
  const std::array applies = {dice.chance(pair[0].p), dice.chance(pair[1].p)};
  for (int i = 0; i < 2; ++i) {
    const bool is_negative = dice.up_to(1) == 0;
    if (applies[i]) {
      steps.add(pair[i].kind, bin_of(pair[i]), is_negative);
    }
  }
  return std::move(steps).finish();
}

}  // namespace autotrainer::image
