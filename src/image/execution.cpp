// Decodes an image, or takes it from the cache, and carries out its plan.

#include "image/execution.h"

#include <algorithm>
#include <optional>

#include "image/pixel_operations.h"
#include "image/plane_colours.h"
#include "image/plane_operations.h"
#include "image/rendering.h"
#include "image/row_kernels.h"

namespace autotrainer::image {
namespace {

using Operations = std::span<const Operation>;

template <typename What>
bool is(const Operation& operation) {
  return std::holds_alternative<What>(operation.what);
}

bool works_in_place(const Operation& operation) {
  const auto* adjust = std::get_if<Adjust>(&operation.what);
  return is<Patch>(operation) || is<Scale>(operation) || is<Blur>(operation) ||
         (adjust != nullptr && adjust->kind != Adjustment::sharpness);
}

/// Carries an image through some operations, as packed pixels or as planes.
class Execution {
 public:
  /// `out` is where the last operation's planes belong, if they are floats.
  Execution(Operations operations, Size size, int channels, Scratch& scratch, float* out = nullptr)
      : rest_(operations), needed_(whole(size)), channels_(channels), scratch_(scratch), out_(out) {
    const auto first = std::ranges::find_if_not(operations, is<Grayscale>);
    if (first != operations.end() && is<Geometry>(*first)) {
      needed_ = rendering_.emplace(std::get<Geometry>(first->what)).needed();
    }
  }

  /// Returns the part of the input that `run` needs.
  const Window& needed() const { return needed_; }
  const Picture& picture() const { return picture_; }
  int channels() const { return channels_; }

  void run(const Picture& picture) {
    picture_ = picture;
    run();
  }

  void run(const float* values, Size size) {
    planes_ = place_for(size);
    std::copy_n(values, planes_.area() * channels_, planes_.data);
    run();
  }

  void write(Kind kind, std::byte* out) const {
    auto* bytes = reinterpret_cast<std::uint8_t*>(out);
    const auto count = planes_.area() * channels_;
    if (is_packed()) {
      write_packed(kind, bytes);
    } else if (kind == Kind::bytes) {
      std::transform(planes_.data, planes_.data + count, bytes, byte_of);
    } else if (planes_.data != out_) {
      std::copy_n(planes_.data, count, out_);
    }
  }

 private:
  bool is_packed() const { return planes_.data == nullptr; }

  void run() {
    while (!rest_.empty()) {
      const auto& operation = rest_.front();
      rest_ = rest_.subspan(1);
      are_bytes_ = operation.is_on_bytes;
      rounds_blends_ = operation.rounds_blends;
      std::visit([this](const auto& what) { apply(what); }, operation.what);
    }
  }

  /// Returns room for planes, which is the output itself if they need not move again.
  Planes place_for(Size size) {
    if (out_ != nullptr && std::ranges::all_of(rest_, works_in_place)) {
      return {.data = out_, .size = size, .channels = channels_};
    }
    return scratch_.take(size, channels_);
  }

  void keep_rounded(const Planes& planes) {
    planes_ = planes;
    if (are_bytes_) {
      round_to_levels(planes.data, planes.area() * planes.channels);
    }
  }

  void apply(const Geometry& geometry) {
    if (!is_packed()) {
      keep_rounded(reshaped(planes_, geometry, scratch_));
    } else {
      picture_ =
          (rendering_ ? *rendering_ : rendering_.emplace(geometry)).apply(picture_, scratch_);
    }
    rendering_.reset();
  }

  void apply(const Adjust& adjust) {
    if (is_packed()) {
      picture_ = adjusted(picture_, adjust, rounds_blends_, scratch_);
    } else {
      planes_ = adjusted(planes_, adjust, are_bytes_, scratch_);
    }
  }

  void apply(const Grayscale& grey) {
    if (is_packed()) {
      picture_ = greyed(picture_);
    } else {
      planes_ = greyed(planes_, grey.channels, are_bytes_, scratch_);
    }
    channels_ = grey.channels;
  }

  void apply(const Warp& warp) {
    if (is_packed()) {
      picture_ = warped(picture_, warp, scratch_);
    } else {
      keep_rounded(warped(planes_, warp, scratch_));
    }
  }

  void apply(const Blur& blur) { keep_rounded(blurred(planes_, blur, scratch_)); }

  void apply(Patch patch) {
    if (are_bytes_) {
      std::ranges::transform(patch.values, patch.values.begin(), byte_of);
    }
    planes_ = patched(planes_, patch);
  }

  void apply(const Scale& scale) {
    if (!is_packed()) {
      planes_ = scaled(planes_, scale);
      return;
    }
    planes_ = place_for(picture_.window.size());
    for (int channel = 0; channel < channels_; ++channel) {
      for (int row = 0; row < planes_.size.height; ++row) {
        to_floats(
            picture_.row(row), planes_.size.width, channel,
            {.divisor = scale.divisor, .mean = scale.mean[channel], .std = scale.std[channel]},
            planes_.row(channel, row));
      }
    }
  }

  void apply(const ToImage& /*given*/) {
    picture_ = scratch_.take(whole(planes_.size));
    const float gain = are_bytes_ ? 1 : 255;
    for (int y = 0; y < planes_.size.height; ++y) {
      const auto row = [&](int channel) { return planes_.row(channel % channels_, y); };
      const std::array rows = {row(0), row(1), row(2)};
      Pixel* out = picture_.row(y);
      for (int x = 0; x < planes_.size.width; ++x) {
        out[x] = pixel_of(byte_of(rows[0][x] * gain), byte_of(rows[1][x] * gain),
                          byte_of(rows[2][x] * gain));
      }
    }
    planes_ = {};
  }

  void write_packed(Kind kind, std::uint8_t* out) const {
    const auto [height, width] = picture_.window.size();
    const std::ptrdiff_t area = std::ptrdiff_t{height} * width;
    for (int row = 0; row < height; ++row) {
      const auto start = std::ptrdiff_t{row} * width;
      if (kind == Kind::pillow) {
        to_bytes(picture_.row(row), width, channels_, out + (start * channels_));
      }
      for (int channel = 0; kind == Kind::bytes && channel < channels_; ++channel) {
        std::transform(picture_.row(row), picture_.row(row) + width, out + (channel * area) + start,
                       [&](Pixel pixel) { return pixel >> (8 * channel); });
      }
    }
  }

  Operations rest_;
  Window needed_;
  int channels_;
  Scratch& scratch_;
  float* out_;
  std::optional<Rendering> rendering_;  ///< That of the next geometry, if it is already made.
  bool are_bytes_ = true;
  bool rounds_blends_ = true;
  Picture picture_;
  Planes planes_;
};

Picture pixels_of(const Source& source, const Window& window, Scratch& scratch) {
  const auto* array = std::get_if<Array>(&source.pixels);
  return array != nullptr ? decode(*array, window, scratch)
                          : decode(std::get<Content>(source.pixels), window, scratch);
}

/// What comes of an image's fixed operations.
struct FixedResult {
  std::uint64_t key;
  Size size;
  int channels;
};

FixedResult fixed_result_of(const Plan& plan, const Source& source) {
  FixedResult result{.key = source.key, .size = source.size, .channels = plan.input.channels};
  const auto mix = [&](std::uint64_t value) { result.key = mixed(result.key, value); };
  mix(result.channels);
  for (const auto& operation : Operations(plan.operations).first(plan.fixed)) {
    mix(operation.what.index());
    if (const auto* grey = std::get_if<Grayscale>(&operation.what)) {
      mix(result.channels = grey->channels);
      continue;
    }
    const auto& geometry = std::get<Geometry>(operation.what);
    mix(hash_of(std::as_bytes(std::span(geometry.fills))));
    for (const auto& stage : geometry.stages) {
      mix(hash_of(std::as_bytes(std::span(stage.rows))));
      mix(hash_of(std::as_bytes(std::span(stage.columns))));
      mix(stage.resized.height);
      mix(stage.resized.width);
      mix((2 * static_cast<std::uint64_t>(stage.filter)) + (stage.always_across_first ? 1 : 0));
      result.size = stage.mapped();
    }
  }
  return result;
}

/// Carries out the plan by way of the cache. Returns false if that lacks the image and is full.
bool execute_with_cache(const Plan& plan, const Source& source, Scratch& scratch, std::byte* out,
                        float* planes) {
  const auto fixed = fixed_result_of(plan, source);
  const Operations all(plan.operations);
  const SampleCache::Entry entry{.key = fixed.key, .size = fixed.size, .channels = fixed.channels};
  Execution rest(all.subspan(plan.fixed), fixed.size, fixed.channels, scratch, planes);
  auto picture = source.cache->find(entry, rest.needed(), scratch);
  if (!picture && !source.cache->has_room_for(entry)) {
    return false;
  }
  if (!picture) {
    Execution first(all.first(plan.fixed), source.size, plan.input.channels, scratch);
    first.run(pixels_of(source, first.needed(), scratch));
    source.cache->add(entry, picture.emplace(first.picture()));
  }
  rest.run(*picture);
  rest.write(plan.output.kind, out);
  return true;
}

}  // namespace

void execute(const Plan& plan, const Source& source, Scratch& scratch, std::byte* out) {
  auto* planes = plan.output.kind == Kind::floats ? reinterpret_cast<float*>(out) : nullptr;
  scratch.reset();
  if (source.cache != nullptr && execute_with_cache(plan, source, scratch, out, planes)) {
    return;
  }
  Execution execution(plan.operations, source.size, plan.input.channels, scratch, planes);
  if (const auto* const* values = std::get_if<const float*>(&source.pixels)) {
    execution.run(*values, source.size);
  } else {
    execution.run(pixels_of(source, execution.needed(), scratch));
  }
  execution.write(plan.output.kind, out);
}

}  // namespace autotrainer::image
