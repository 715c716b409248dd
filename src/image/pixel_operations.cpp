// Changes the colours of packed pixels and warps them, as Pillow does.

#include "image/pixel_operations.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <stdexcept>
#include <vector>

#include "image/levels.h"
#include "image/pixel_kernels.h"

namespace autotrainer::image {
namespace {

void for_each_row(const Picture& picture, auto work) {
  for (int row = picture.window.rows.begin; row < picture.window.rows.end; ++row) {
    work(picture.row(row), picture.window.columns.length());
  }
}

int mean_grey(const Picture& picture) {
  double sum = 0;
  for_each_row(picture, [&](Pixel* pixels, int count) { sum += sum_of_grey(pixels, count); });
  const auto [height, width] = picture.window.size();
  return static_cast<int>(std::floor((sum / (1.0 * height * width)) + 0.5));
}

/// The pixels at the edge stay as they are.
Picture sharpened(const Picture& picture, Blend blend, Scratch& scratch) {
  const auto output = scratch.take(picture.window);
  const auto [height, width] = picture.window.size();
  for (int row = 0; row < height; ++row) {
    std::copy_n(picture.row(row), width, output.row(row));
    if (row > 0 && row < height - 1) {
      blend_with_smooth(picture.at(row, 1), picture.stride, width - 2, blend, output.at(row, 1));
    }
  }
  return output;
}

void map_levels(const Picture& picture, const Adjust& adjust) {
  std::array<Histogram, 3> counts{};
  if (needs_histogram(adjust.kind)) {
    for_each_row(picture, [&](const Pixel* pixels, int count) {
      for (const Pixel pixel : std::span(pixels, count)) {
        ++counts[0][pixel & 255];
        ++counts[1][(pixel >> 8) & 255];
        ++counts[2][(pixel >> 16) & 255];
      }
    });
  }
  const std::array tables = {table_for(adjust, counts[0]), table_for(adjust, counts[1]),
                             table_for(adjust, counts[2])};
  for_each_row(picture, [&](Pixel* pixels, int count) {
    for (Pixel& pixel : std::span(pixels, count)) {
      pixel = pixel_of(tables[0][pixel & 255], tables[1][(pixel >> 8) & 255],
                       tables[2][(pixel >> 16) & 255]);
    }
  });
}

/// Returns the pixel that holds a coordinate, or -1 if that is outside.
int pixel_at(double coordinate, int length) {
  return coordinate >= 0 && coordinate < length ? static_cast<int>(coordinate) : -1;
}

// The next three take the nearest pixel. They differ in rounding, which decides for a centre that
// falls on a pixel's border, and each is used where Pillow rounds in that way.

void pick_by_axes(const Picture& input, const Warp& warp, Pixel fill, const Picture& output) {
  const auto picks = [](double step, double offset, int count, int length) {
    std::vector<int> positions(count);
    double centre = offset + (step * 0.5);
    for (int& position : positions) {
      position = pixel_at(centre, length);
      centre += step;
    }
    return positions;
  };
  const auto& m = warp.matrix;
  const auto columns = picks(m[0], m[2], warp.size.width, input.window.columns.end);
  const auto rows = picks(m[4], m[5], warp.size.height, input.window.rows.end);
  for (int y = 0; y < warp.size.height; ++y) {
    std::ranges::transform(columns, output.row(y), [&, row = rows[y]](int column) {
      return row < 0 || column < 0 ? fill : *input.at(row, column);
    });
  }
}

void pick_in_fixed_point(const Picture& input, const Warp& warp, Pixel fill,
                         const Picture& output) {
  const auto fixed = [](double value) {
    return static_cast<std::int64_t>(std::floor((value * 65536) + 0.5));
  };
  const auto [a, b, c, d, e, f, g, h] = warp.matrix;
  const auto height = static_cast<std::uint64_t>(input.window.rows.end);
  const auto width = static_cast<std::uint64_t>(input.window.columns.end);
  const std::array step = {fixed(a), fixed(d)};
  for (int y = 0; y < warp.size.height; ++y) {
    auto across = fixed(c + (a * 0.5) + (b * 0.5)) + (y * fixed(b));
    auto down = fixed(f + (d * 0.5) + (e * 0.5)) + (y * fixed(e));
    for (Pixel& pixel : std::span(output.row(y), warp.size.width)) {
      const auto column = static_cast<std::uint64_t>(across >> 16);
      const auto row = static_cast<std::uint64_t>(down >> 16);
      pixel = column < width && row < height ? input.data[(row * input.stride) + column] : fill;
      across += step[0];
      down += step[1];
    }
  }
}

void pick_exactly(const Picture& input, const Warp& warp, Pixel fill, const Picture& output) {
  const auto [a, b, c, d, e, f, g, h] = warp.matrix;
  for (int y = 0; y < warp.size.height; ++y) {
    for (int x = 0; x < warp.size.width; ++x) {
      const double across = x + 0.5;
      const double down = y + 0.5;
      const double depth = (g * across) + (h * down) + 1;
      const int column =
          pixel_at(((a * across) + (b * down) + c) / depth, input.window.columns.end);
      const int row = pixel_at(((d * across) + (e * down) + f) / depth, input.window.rows.end);
      *output.at(y, x) = row < 0 || column < 0 ? fill : *input.at(row, column);
    }
  }
}

bool fits_fixed_point(const Warp& warp) {
  const auto reach = [&](std::size_t first) {
    const auto& m = warp.matrix;
    return (std::abs(m[first]) * warp.size.width) + (std::abs(m[first + 1]) * warp.size.height) +
           std::abs(m[first + 2]);
  };
  return std::max(reach(0), reach(3)) < 32768;
}

}  // namespace

Picture greyed(const Picture& picture) {
  for_each_row(picture, make_grey);
  return picture;
}

Picture adjusted(const Picture& picture, const Adjust& adjust, bool rounds_blends,
                 Scratch& scratch) {
  const Blend blend{.factor = static_cast<float>(adjust.amount), .bias = rounds_blends ? 0.5F : 0};
  if (adjust.kind == Adjustment::brightness || adjust.kind == Adjustment::contrast) {
    const int level = adjust.kind == Adjustment::contrast ? mean_grey(picture) : 0;
    for_each_row(picture,
                 [&](Pixel* row, int count) { blend_with_level(row, count, level, blend); });
  } else if (adjust.kind == Adjustment::saturation) {
    for_each_row(picture, [&](Pixel* row, int count) { blend_with_grey(row, count, blend); });
  } else if (adjust.kind == Adjustment::sharpness) {
    return sharpened(picture, blend, scratch);
  } else if (adjust.kind == Adjustment::hue) {
    const auto shift = static_cast<int>(adjust.amount * 255);
    for_each_row(picture, [&](Pixel* row, int count) { shift_hue(row, count, shift); });
  } else {
    map_levels(picture, adjust);
  }
  return picture;
}

Picture warped(const Picture& picture, const Warp& warp, Scratch& scratch) {
  if (picture.stride * picture.window.rows.end > std::numeric_limits<int>::max()) {
    throw std::length_error("it has too many pixels to be warped. Shrink it first");
  }
  const auto output = scratch.take(whole(warp.size));
  const Pixel fill = pixel_of(warp.sampling.fill.value_or(Colour{}));
  if (const auto filter = warp.sampling.filter; filter != Filter::nearest) {
    for (int row = 0; row < warp.size.height; ++row) {
      warp_row(picture, warp.matrix, filter, fill, row, warp.size.width, output.row(row));
    }
  } else if (warp.is_affine() && warp.matrix[1] == 0 && warp.matrix[3] == 0) {
    pick_by_axes(picture, warp, fill, output);
  } else if (warp.is_affine() && fits_fixed_point(warp)) {
    pick_in_fixed_point(picture, warp, fill, output);
  } else {
    pick_exactly(picture, warp, fill, output);
  }
  return output;
}

}  // namespace autotrainer::image
