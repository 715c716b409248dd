// Crops, resizes, warps, blurs, erases and normalizes planes, as torchvision does for tensors.

#include "image/plane_operations.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <span>
#include <vector>

#include "image/resample.h"
#include "image/row_kernels.h"

namespace autotrainer::image {
namespace {

Planes remapped(const Planes& input, const Stage& stage, const std::vector<Pixel>& fills,
                Scratch& scratch) {
  const auto output = scratch.take(stage.mapped(), input.channels);
  for (int channel = 0; channel < input.channels; ++channel) {
    const auto fill = [&](int code) {
      return static_cast<float>((fills[-1 - code] >> (8 * channel)) & 255);
    };
    for (int y = 0; y < output.size.height; ++y) {
      const int row = stage.rows[y];
      const float* in = input.row(channel, std::max(row, 0));
      std::ranges::transform(stage.columns, output.row(channel, y), [&](int column) {
        return row < 0 || column < 0 ? fill(std::min(row, column)) : in[column];
      });
    }
  }
  return output;
}

/// Resizes the columns to `height`, and returns them as rows, so that a second call resizes the
/// other axis and turns the image back.
Planes resized_and_turned(const Planes& input, int height, Filter filter, Scratch& scratch) {
  const Taps taps(input.size.height, height, {.end = height}, filter);
  const int width = input.size.width;
  const auto output = scratch.take({.height = width, .width = height}, input.channels);
  std::vector<float> sums(width);
  std::vector<float> weights;
  for (int channel = 0; channel < input.channels; ++channel) {
    for (int y = 0; y < height; ++y) {
      weights.clear();
      for (const auto weight : taps.weights(y)) {
        weights.push_back(static_cast<float>(weight) / (1 << kWeightBits));
      }
      sum_rows(input.row(channel, taps.first(y)), width, weights, sums.data(), width);
      for (int x = 0; x < width; ++x) {
        output.row(channel, x)[y] = sums[x];
      }
    }
  }
  return output;
}

/// The up to four pixels from which a warped one is blended. Those outside have no weight.
struct Corners {
  std::array<std::ptrdiff_t, 4> offsets = {};
  std::array<float, 4> weights = {};
};

Corners corners_at(double x, double y, Size size) {
  Corners corners;
  if (x > -1 && x < size.width && y > -1 && y < size.height) {
    const int left = static_cast<int>(x + 1) - 1;
    const int top = static_cast<int>(y + 1) - 1;
    for (int i = 0; i < 4; ++i) {
      const int column = left + (i % 2);
      const int row = top + (i / 2);
      if (column >= 0 && column < size.width && row >= 0 && row < size.height) {
        corners.offsets[i] = (std::ptrdiff_t{row} * size.width) + column;
        corners.weights[i] =
            static_cast<float>((1 - std::abs(x - column)) * (1 - std::abs(y - row)));
      }
    }
  }
  return corners;
}

/// Writes one value for each channel, which lie `gap` apart, blended from around a point.
void blend_at(double x, double y, const Planes& input, const std::optional<Colour>& fill,
              float* out, std::ptrdiff_t gap) {
  if (const auto [height, width] = input.size;
      x >= 0 && x < width - 1 && y >= 0 && y < height - 1) {
    const auto right = static_cast<float>(x - static_cast<int>(x));
    const auto down = static_cast<float>(y - static_cast<int>(y));
    const float* in = input.row(0, static_cast<int>(y)) + static_cast<int>(x);
    for (int channel = 0; channel < input.channels; ++channel) {
      const float* top = in + (channel * input.area());
      out[channel * gap] = (((top[0] * (1 - right)) + (top[1] * right)) * (1 - down)) +
                           (((top[width] * (1 - right)) + (top[width + 1] * right)) * down);
    }
    return;
  }
  const auto [offsets, weights] = corners_at(x, y, input.size);
  const float inside = std::accumulate(weights.begin(), weights.end(), 0.0F);
  for (int channel = 0; channel < input.channels; ++channel) {
    float value = 0;
    for (int i = 0; i < 4; ++i) {
      value += weights[i] == 0 ? 0 : weights[i] * input.plane(channel)[offsets[i]];
    }
    out[channel * gap] =
        fill ? (value * inside) + ((1 - inside) * static_cast<float>((*fill)[channel])) : value;
  }
}

/// Does the same with the nearest pixel.
void pick_at(double x, double y, const Planes& input, const std::optional<Colour>& fill, float* out,
             std::ptrdiff_t gap) {
  // Adding this number rounds halves to the even neighbour, as torch does, without a call.
  constexpr double kNoFraction = 0x1.8p52;
  x = (x + kNoFraction) - kNoFraction;
  y = (y + kNoFraction) - kNoFraction;
  const bool is_inside = x >= 0 && x < input.size.width && y >= 0 && y < input.size.height;
  const float* in = is_inside ? input.row(0, static_cast<int>(y)) + static_cast<int>(x) : nullptr;
  for (int channel = 0; channel < input.channels; ++channel) {
    out[channel * gap] = is_inside ? in[channel * input.area()]
                                   : static_cast<float>(fill.value_or(Colour{})[channel]);
  }
}

std::vector<float> bell_curve(int length, float sigma) {
  std::vector<float> weights(length);
  const int middle = length / 2;
  for (int i = 0; i < length; ++i) {
    const float distance = static_cast<float>(i - middle) / sigma;
    weights[i] = std::exp(-0.5F * distance * distance);
  }
  const float total = std::accumulate(weights.begin(), weights.end(), 0.0F);
  for (float& weight : weights) {
    weight = weight < 1e-20F ? 0 : weight / total;  // Subnormal numbers would be slow.
  }
  return weights;
}

int mirrored(int position, int length) {
  return length - 1 - std::abs(length - 1 - std::abs(position));
}

}  // namespace

Planes reshaped(Planes planes, const Geometry& geometry, Scratch& scratch) {
  for (const auto& stage : geometry.stages) {
    planes = remapped(planes, stage, geometry.fills, scratch);
    if (stage.resized != Size{}) {
      planes = resized_and_turned(planes, stage.resized.height, stage.filter, scratch);
      planes = resized_and_turned(planes, stage.resized.width, stage.filter, scratch);
    }
  }
  return planes;
}

Planes warped(const Planes& planes, const Warp& warp, Scratch& scratch) {
  const auto output = scratch.take(warp.size, planes.channels);
  const auto [a, b, c, d, e, f, g, h] = warp.matrix;
  const auto& fill = warp.sampling.fill;
  for (int row = 0; row < warp.size.height; ++row) {
    for (int column = 0; column < warp.size.width; ++column) {
      const double x = column + 0.5;
      const double y = row + 0.5;
      const double zoom = warp.is_affine() ? 1 : 1 / ((g * x) + (h * y) + 1);
      const double across = (((a * x) + (b * y) + c) * zoom) - 0.5;
      const double down = (((d * x) + (e * y) + f) * zoom) - 0.5;
      float* out = output.row(0, row) + column;
      if (warp.sampling.filter == Filter::nearest) {
        pick_at(across, down, planes, fill, out, output.area());
      } else {
        blend_at(across, down, planes, fill, out, output.area());
      }
    }
  }
  return output;
}

Planes blurred(const Planes& planes, const Blur& blur, Scratch& scratch) {
  const auto [height, width] = planes.size;
  const auto across = bell_curve(blur.kernel_size.width, blur.sigma);
  const auto down = bell_curve(blur.kernel_size.height, blur.sigma);
  const int left = blur.kernel_size.width / 2;
  const int top = blur.kernel_size.height / 2;
  const auto taller = scratch.take({.height = height + (2 * top), .width = width}, 1);
  std::vector<float> wider(width + (2 * left));
  for (int channel = 0; channel < planes.channels; ++channel) {
    for (int y = 0; y < taller.size.height; ++y) {
      const float* row = planes.row(channel, mirrored(y - top, height));
      std::reverse_copy(row + 1, row + 1 + left, wider.begin());
      std::copy_n(row, width, wider.begin() + left);
      std::reverse_copy(row + width - 1 - left, row + width - 1, wider.begin() + left + width);
      sum_rows(wider.data(), 1, across, taller.row(0, y), width);
    }
    for (int y = 0; y < height; ++y) {
      sum_rows(taller.row(0, y), width, down, planes.row(channel, y), width);
    }
  }
  return planes;
}

Planes patched(const Planes& planes, const Patch& patch) {
  const auto [rows, columns] = patch.window;
  const bool is_plain = std::ssize(patch.values) == planes.channels;
  const float* values = patch.values.data();
  for (int channel = 0; channel < planes.channels; ++channel) {
    for (int y = rows.begin; y < rows.end; ++y) {
      float* out = planes.row(channel, y) + columns.begin;
      if (is_plain) {
        std::fill_n(out, columns.length(), patch.values[channel]);
      } else {
        std::copy_n(values, columns.length(), out);
        values += columns.length();
      }
    }
  }
  return planes;
}

Planes scaled(const Planes& planes, const Scale& scale) {
  for (int channel = 0; channel < planes.channels; ++channel) {
    for (float& value : std::span(planes.plane(channel), planes.area())) {
      value = ((value / scale.divisor) - scale.mean[channel]) / scale.std[channel];
    }
  }
  return planes;
}

}  // namespace autotrainer::image
