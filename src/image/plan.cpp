// Draws the random parameters of an image's transforms, and lists the operations that result.

#include "image/plan.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>
#include <utility>

#include "base/errors.h"

namespace autotrainer::image {
namespace {

std::atomic<bool> is_older_pillow = false;

bool normalizes(const Scale& scale) {
  return scale.mean != Scale{}.mean || scale.std != Scale{}.std;
}

bool is_black(const Colour& colour) { return colour == Colour{}; }

// These tell whether a transform of packed pixels gives what it would after the scale.

bool commutes(const Scale& /*scale*/, const auto& /*crop_or_flip*/, int /*channels*/) {
  return true;
}
bool commutes(const Scale& scale, const CenterCrop& /*given*/, int /*channels*/) {
  return !normalizes(scale);
}
bool commutes(const Scale& scale, const Pad& given, int /*channels*/) {
  return !normalizes(scale) && is_black(given.fill);
}
bool commutes(const Scale& scale, const RandomCrop& given, int /*channels*/) {
  return !normalizes(scale) && is_black(given.fill);
}
/// A resize of bytes rounds to whole levels, which is harmless only in a photo. A single channel
/// may hold labels, and the bicubic filter overshoots where bytes are clamped.
bool commutes(const Scale& scale, const Resize& given, int channels) {
  return given.filter == Filter::bilinear && channels == 3 && scale.divisor == 255;
}
bool commutes(const Scale& scale, const RandomResizedCrop& given, int channels) {
  return commutes(scale, Resize{.filter = given.filter}, channels);
}

std::array<float, 3> per_channel(const std::vector<double>& values) {
  const auto at = [&](std::size_t i) { return static_cast<float>(values[i % values.size()]); };
  return {at(0), at(1), at(2)};
}

}  // namespace

class Planner::Adder {
 public:
  Adder(Planner& planner, Dice& dice)
      : planner_(planner), form_(planner.plan_.output), dice_(dice) {}

  template <typename Geometric>
    requires requires(GeometryBuilder builder, Geometric given, Dice& dice) {
      builder.add(given, dice);
    }
  void operator()(const Geometric& given) {
    if (planner_.pending_ && !commutes(*planner_.pending_, given, form_.channels)) {
      planner_.unpack();
    }
    auto& geometry = planner_.geometry_;
    auto& builder = geometry ? *geometry : geometry.emplace(size(), planner_.pixel_limit_);
    builder.always_across_first = form_.kind != Kind::pillow || is_older_pillow;
    builder.add(given, dice_);
  }

  void operator()(const Adjust& given) { change_colours(given); }
  void operator()(const Affine& given) { (*this)(warp_of(given, size())); }
  void operator()(const RandomAffine& given) { (*this)(draw_warp(given, size(), dice_)); }
  void operator()(const RandAugment& given) { augment(given); }
  void operator()(const TrivialAugmentWide& given) { augment(given); }
  void operator()(const AutoAugment& given) { augment(given); }

  void operator()(const Warp& warp) {
    check_pixel_limit("rotating would give it ", warp.size.height, warp.size.width,
                      planner_.pixel_limit_);
    change_colours(warp);
    planner_.plan_.size = warp.size;
  }

  void operator()(const RandomRotation& given) {
    (*this)(rotation_by(dice_.between(given.degrees[0], given.degrees[1]), given, size()));
  }

  void operator()(const RandomPerspective& given) {
    if (dice_.chance(given.p)) {
      (*this)(draw_warp(given, size(), dice_));
    }
  }

  void operator()(const ColorJitter& given) {
    constexpr std::array kKinds = {Adjustment::brightness, Adjustment::contrast,
                                   Adjustment::saturation, Adjustment::hue};
    const std::array ranges = {given.brightness, given.contrast, given.saturation, given.hue};
    const auto order = dice_.permutation(4);
    std::array<double, 4> amounts{};
    for (int i = 0; i < 4; ++i) {
      const auto& range = ranges[i];
      amounts[i] = range ? dice_.between((*range)[0], (*range)[1]) : 0;
    }
    for (const int i : order) {
      if (ranges[i]) {
        change_colours(Adjust{.kind = kKinds[i], .amount = amounts[i]});
      }
    }
  }

  void operator()(const Grayscale& given) {
    change_colours(given);
    form_.channels = given.channels;
  }

  void operator()(const RandomGrayscale& given) {
    if (dice_.chance(given.p)) {
      (*this)(Grayscale{.channels = form_.channels});
    }
  }

  void operator()(const GaussianBlur& given) {
    const auto [height, width] = given.kernel_size;
    if (height / 2 >= size().height || width / 2 >= size().width) {
      throw std::runtime_error("it is too small for GaussianBlur's kernel. Resize it first");
    }
    on_planes(Blur{.kernel_size = given.kernel_size,
                   .sigma = dice_.between(given.sigma[0], given.sigma[1])});
  }

  void operator()(const ToTensor& given) {
    if (given.values == Values::bytes || form_.kind == Kind::floats) {
      form_.kind = form_.kind == Kind::floats ? Kind::floats : Kind::bytes;
      return;
    }
    const Scale scale{.divisor = given.values == Values::unit ? 255.0F : 1.0F};
    if (planner_.is_packed_) {
      planner_.pending_ = scale;
    } else {
      planner_.push(scale);
    }
    form_.kind = Kind::floats;
  }

  void operator()(const ToImage& given) {
    if (form_.kind == Kind::floats) {
      planner_.unpack();
    }
    if (!planner_.is_packed_) {
      planner_.push(given);
    }
    planner_.is_packed_ = true;
    form_.kind = Kind::pillow;
  }

  void operator()(const Normalize& given) {
    Scale scale{.mean = per_channel(given.mean), .std = per_channel(given.std)};
    auto& pending = planner_.pending_;
    if (pending && !normalizes(*pending)) {
      scale.divisor = pending->divisor;
      pending = scale;
    } else {
      on_planes(scale);
    }
  }

  void operator()(const RandomErasing& given) {
    constexpr int kTries = 10;
    const auto [height, width] = size();
    for (int tries = dice_.chance(given.p) ? kTries : 0; tries > 0; --tries) {
      const auto [rows, columns] =
          draw_sides(1.0 * height * width, given.scale, given.ratio, dice_);
      if (rows < height && columns < width) {
        const Size part{.height = static_cast<int>(rows), .width = static_cast<int>(columns)};
        auto values = values_for(part, given.value, given.random_value);
        const int top = dice_.up_to(height - part.height);
        erase({.top = top, .left = dice_.up_to(width - part.width), .size = part},
              std::move(values));
        return;
      }
    }
  }

  void operator()(const RandomApply& given) {
    if (dice_.chance(given.p)) {
      planner_.add(given.transforms, dice_);
    }
  }

  void operator()(const RandomChoice& given) {
    const auto count = static_cast<int>(given.choices.size());
    planner_.add(given.choices.at(dice_.choice(count, given.weights)), dice_);
  }

  void operator()(const RandomOrder& given) {
    for (const int i : dice_.order(static_cast<int>(given.parts.size()))) {
      planner_.add(given.parts.at(i), dice_);
    }
  }

  void erase(const Crop& part, std::vector<float> values) {
    on_planes(Patch{.window = {.rows = {.begin = part.top, .end = part.top + part.size.height},
                               .columns = {.begin = part.left, .end = part.left + part.size.width}},
                    .values = std::move(values)});
  }

 private:
  Size size() const { return planner_.size(); }

  /// Adds an operation that Pillow and torchvision each compute in their own way.
  void change_colours(const auto& what) {
    if (form_.kind != Kind::pillow) {
      planner_.unpack();
    }
    planner_.push(what);
  }

  /// Adds an operation for which torchvision makes a tensor even of Pillow's images.
  void on_planes(decltype(Operation::what) what) {
    planner_.unpack();
    planner_.push(std::move(what));
    if (form_.kind == Kind::pillow) {
      (*this)(ToImage{});
    }
  }

  void augment(const auto& given) {
    for (const auto& step : draw_steps(given, form_.kind, size(), dice_)) {
      std::visit(*this, step);
    }
  }

  std::vector<float> values_for(Size part, const std::vector<double>& value, bool is_noise) {
    const auto area = is_noise ? std::int64_t{part.height} * part.width : 1;
    std::vector<float> values(area * form_.channels);
    if (!is_noise) {
      std::copy_n(per_channel(value).begin(), form_.channels, values.begin());
    } else {
      dice_.fill_with_normal(values);
    }
    return values;
  }

  Planner& planner_;
  Form& form_;
  Dice& dice_;
};

void follow_older_pillow(bool is_older) { is_older_pillow = is_older; }

Window narrow_input(Plan& plan, Size size) {
  auto* geometry =
      plan.operations.empty() ? nullptr : std::get_if<Geometry>(&plan.operations[0].what);
  if (geometry == nullptr) {
    return whole(size);
  }
  const auto narrowed = [](AxisMap& map) {
    const auto read = read_by(map);
    for (int& position : map) {
      position -= position < 0 ? 0 : read.begin;
    }
    return read;
  };
  auto& stage = geometry->stages.front();
  return {.rows = narrowed(stage.rows), .columns = narrowed(stage.columns)};
}

Planner::Planner(Size size, Form form, std::int64_t pixel_limit)
    : plan_{.input = form, .output = form, .size = size},
      pixel_limit_(pixel_limit),
      is_packed_(form.kind != Kind::floats) {
  check_pixel_limit("it has ", size.height, size.width, pixel_limit);
}

void Planner::add(std::span<const Transform> transforms, Dice& dice) {
  for (const auto& transform : transforms) {
    if (is_random(transform)) {
      end_fixed_part();
    }
    std::visit(Adder(*this, dice), transform);
  }
}

void Planner::add(const Warp& warp) {
  SeededDice unused(0);
  end_fixed_part();
  Adder(*this, unused)(warp);
}

void Planner::overwrite(const Crop& window, std::vector<float> values) {
  validate(window);
  check_within(window, size());
  const auto count = std::int64_t{window.size.height} * window.size.width * form().channels;
  require(std::ssize(values) == count || std::ssize(values) == form().channels,
          "A window needs a value for each channel, or for each channel of each pixel.");
  SeededDice unused(0);
  end_fixed_part();
  Adder(*this, unused).erase(window, std::move(values));
}

void Planner::end_fixed_part() {
  if (!std::exchange(is_fixed_, false)) {
    return;
  }
  end_geometry();
  const auto& operations = plan_.operations;
  const auto is_fixed = [](const Operation& operation) {
    return std::holds_alternative<Geometry>(operation.what) ||
           std::holds_alternative<Grayscale>(operation.what);
  };
  plan_.fixed = std::ranges::find_if_not(operations, is_fixed) - operations.begin();
}

Plan Planner::finish() && {
  end_fixed_part();
  if (form().kind == Kind::floats) {
    unpack();
  }
  end_geometry();
  return std::move(plan_);
}

void Planner::push(decltype(Operation::what) what) {
  end_geometry();
  plan_.operations.push_back({.what = std::move(what),
                              .is_on_bytes = form().kind != Kind::floats,
                              .rounds_blends = !is_older_pillow});
}

void Planner::end_geometry() {
  if (geometry_) {
    plan_.size = geometry_->size();
    auto geometry = std::move(*geometry_).finish();
    geometry_.reset();
    push(std::move(geometry));
  }
}

void Planner::unpack() {
  if (std::exchange(is_packed_, false)) {
    push(std::exchange(pending_, {}).value_or(Scale{}));
  }
}

}  // namespace autotrainer::image
