// Changes the colours of planes as torchvision does for tensors. Highway includes this file once
// for each instruction set, and the compiler vectorizes the loops for each.

#include "image/plane_colours.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "image/levels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "image/plane_colours.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace autotrainer::image::HWY_NAMESPACE {

/// What torchvision multiplies floats by to get bytes.
constexpr float kAlmost256 = 255.999F;

/// Says how the values are kept within their range.
struct Depth {
  bool are_bytes;
  float white;

  /// NaN stays NaN, as in torch.
  HWY_INLINE float fitted(float value) const {
    const float clamped = value < 0 ? 0 : (value > white ? white : value);
    return cut(clamped);
  }
  HWY_INLINE float cut(float value) const { return are_bytes ? __builtin_truncf(value) : value; }
  HWY_INLINE float blended(float value, float other, float factor) const {
    return fitted((value * factor) + (other * (1 - factor)));
  }
};

std::span<float> values_of(const Planes& planes) {
  return {planes.data, static_cast<std::size_t>(planes.area() * planes.channels)};
}

Planes grey_plane(const Planes& planes, Depth depth, Scratch& scratch) {
  if (planes.channels == 1) {
    return planes;
  }
  const auto grey = scratch.take(planes.size, 1);
  const auto area = planes.area();
  const float* red = planes.data;
  for (std::ptrdiff_t i = 0; i < area; ++i) {
    grey.data[i] =
        depth.cut((red[i] * 0.2989F) + (red[area + i] * 0.587F) + (red[(2 * area) + i] * 0.114F));
  }
  return grey;
}

float mean_of(const Planes& plane) {
  std::array<double, kLanes> sums{};  // Separate sums do not wait for each other.
  const auto area = plane.area();
  for (std::ptrdiff_t first = 0; first < area; first += kLanes) {
    for (std::ptrdiff_t i = 0; i < std::min<std::ptrdiff_t>(kLanes, area - first); ++i) {
      sums[i] += plane.data[first + i];
    }
  }
  double sum = 0;
  for (const double part : sums) {
    sum += part;
  }
  return static_cast<float>(sum / static_cast<double>(area));
}

void saturate(const Planes& planes, float factor, Depth depth, Scratch& scratch) {
  const float* grey = grey_plane(planes, depth, scratch).data;
  for (int channel = 0; channel < 3; ++channel) {
    float* values = planes.plane(channel);
    for (std::ptrdiff_t i = 0; i < planes.area(); ++i) {
      values[i] = depth.blended(values[i], grey[i], factor);
    }
  }
}

Planes sharpen(const Planes& planes, float factor, Depth depth, Scratch& scratch) {
  const auto [height, width] = planes.size;
  if (height <= 2 || width <= 2) {
    return planes;
  }
  const auto output = scratch.take(planes.size, planes.channels);
  for (std::ptrdiff_t i = 0; i < planes.area() * planes.channels; ++i) {
    output.data[i] = depth.fitted(planes.data[i]);
  }
  for (int channel = 0; channel < planes.channels; ++channel) {
    for (int y = 1; y < height - 1; ++y) {
      const float* row = planes.row(channel, y);
      float* __restrict out = output.row(channel, y);
      for (int x = 1; x < width - 1; ++x) {
        const float* above = row + x - width;
        const float* below = row + x + width;
        const float smooth = (above[-1] + above[0] + above[1] + row[x - 1] + (5 * row[x]) +
                              row[x + 1] + below[-1] + below[0] + below[1]) /
                             13;
        const float other = depth.are_bytes ? __builtin_rintf(smooth) : smooth;
        out[x] = depth.fitted(row[x] + ((other - row[x]) * (1 - factor)));
      }
    }
  }
  return output;
}

void turn_hue(float* __restrict reds, float* __restrict greens, float* __restrict blues,
              std::ptrdiff_t count, float turns, Depth depth) {
  const float gain = depth.are_bytes ? kAlmost256 / 255 : 1;
  for (std::ptrdiff_t i = 0; i < count; ++i) {
    const float red = reds[i];
    const float green = greens[i];
    const float blue = blues[i];
    const float most = HWY_MAX(red, HWY_MAX(green, blue));
    const float spread = most - HWY_MIN(red, HWY_MIN(green, blue));
    const float lead = red == most ? green - blue : (green == most ? blue - red : red - green);
    const float sector = red == most ? 0.0F : (green == most ? 2.0F : 4.0F);
    const float sixths = sector + (lead / (spread > 0 ? spread : 1)) + (6 * turns);
    // A channel is at its greatest within a sixth of its own hue, and at its least beyond two.
    const auto level = [&](float own) HWY_ATTR {
      const float offset = sixths - own;
      const float beyond = __builtin_fabsf(offset - (6 * __builtin_rintf(offset * (1.0F / 6)))) - 1;
      const float value = gain * (most - (spread * HWY_MIN(HWY_MAX(beyond, 0.0F), 1.0F)));
      return beyond > 0 ? depth.fitted(value) : depth.cut(value);  // The greatest is not clamped.
    };
    reds[i] = level(0);
    greens[i] = level(2);
    blues[i] = level(4);
  }
}

void stretch(std::span<float> values, Depth depth) {
  float least = values[0];
  float most = values[0];
  for (const float value : values) {
    least = HWY_MIN(least, value);
    most = HWY_MAX(most, value);
  }
  const float step = most == least ? 1 : (most - least) * (1 / depth.white);
  least = most == least ? 0 : least;
  for (float& value : values) {
    value = depth.fitted((value - least) / step);
  }
}

void map_plane(std::span<float> values, const Adjust& adjust, Depth depth) {
  const auto level_of = [gain = depth.are_bytes ? 1 : kAlmost256](float value) {
    return byte_of(value * gain);
  };
  Histogram counts{};
  for (const float value : needs_histogram(adjust.kind) ? values : std::span<float>()) {
    ++counts[level_of(value)];
  }
  const auto table = table_for(adjust, counts);
  const float unit = depth.are_bytes ? 1 : 1.0F / 255;
  for (float& value : values) {
    value = unit * static_cast<float>(table[level_of(value)]);
  }
}

/// Applies an adjustment that treats each channel on its own.
void adjust_plane(std::span<float> values, const Adjust& adjust, Depth depth) {
  const auto amount = static_cast<float>(adjust.amount);
  if (adjust.kind == Adjustment::autocontrast) {
    stretch(values, depth);
  } else if (adjust.kind == Adjustment::invert || adjust.kind == Adjustment::solarize) {
    const bool is_for_all = adjust.kind == Adjustment::invert;
    for (float& value : values) {
      value = is_for_all || value >= amount ? depth.white - value : value;
    }
  } else if (adjust.kind == Adjustment::posterize && !depth.are_bytes) {
    const float levels = std::exp2(std::trunc(amount));
    for (float& value : values) {
      const float level = __builtin_floorf(value * levels);
      value = (level < 0 ? 0 : (level > levels - 1 ? levels - 1 : level)) / levels;
    }
  } else {
    map_plane(values, adjust, depth);
  }
}

Depth depth_of(bool are_bytes) { return {.are_bytes = are_bytes, .white = are_bytes ? 255.0F : 1}; }

Planes grey_loops(const Planes& planes, int channels, bool are_bytes, Scratch& scratch) {
  const auto grey = grey_plane(planes, depth_of(are_bytes), scratch);
  if (channels == 1) {
    return grey;
  }
  const auto output = scratch.take(planes.size, channels);
  for (int channel = 0; channel < channels; ++channel) {
    std::copy_n(grey.data, grey.area(), output.plane(channel));
  }
  return output;
}

Planes adjust_loops(const Planes& planes, const Adjust& adjust, bool are_bytes, Scratch& scratch) {
  const auto depth = depth_of(are_bytes);
  const auto amount = static_cast<float>(adjust.amount);
  const auto kind = adjust.kind;
  if (kind == Adjustment::brightness || kind == Adjustment::contrast) {
    const float other =
        kind == Adjustment::contrast ? mean_of(grey_plane(planes, depth, scratch)) : 0;
    for (float& value : values_of(planes)) {
      value = depth.blended(value, other, amount);
    }
  } else if (kind == Adjustment::sharpness) {
    return sharpen(planes, amount, depth, scratch);
  } else if (kind == Adjustment::saturation && planes.channels == 3) {
    saturate(planes, amount, depth, scratch);
  } else if (kind == Adjustment::hue && planes.channels == 3) {
    turn_hue(planes.plane(0), planes.plane(1), planes.plane(2), planes.area(), amount, depth);
  } else if (kind != Adjustment::saturation && kind != Adjustment::hue) {
    for (int channel = 0; channel < planes.channels; ++channel) {
      adjust_plane({planes.plane(channel), static_cast<std::size_t>(planes.area())}, adjust, depth);
    }
  }
  return planes;
}

}  // namespace autotrainer::image::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace autotrainer::image {

HWY_EXPORT(grey_loops);
HWY_EXPORT(adjust_loops);

Planes greyed(const Planes& planes, int channels, bool are_bytes, Scratch& scratch) {
  return HWY_DYNAMIC_DISPATCH(grey_loops)(planes, channels, are_bytes, scratch);
}

Planes adjusted(const Planes& planes, const Adjust& adjust, bool are_bytes, Scratch& scratch) {
  return HWY_DYNAMIC_DISPATCH(adjust_loops)(planes, adjust, are_bytes, scratch);
}

}  // namespace autotrainer::image
#endif
