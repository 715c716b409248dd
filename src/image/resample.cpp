// Resizes images with Pillow's filters, one direction at a time.

#include "image/resample.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "image/row_kernels.h"

namespace autotrainer::image {
namespace {

constexpr std::int32_t kOne = 1 << kWeightBits;

int radius_of(Filter filter) {
  return filter == Filter::bilinear ? 1 : (filter == Filter::bicubic ? 2 : 3);
}

double sinc(double x) {
  return x == 0 ? 1 : std::sin(x * std::numbers::pi) / (x * std::numbers::pi);
}

double response(Filter filter, double distance) {
  const double x = std::abs(distance);
  if (x >= radius_of(filter)) {
    return 0;
  }
  if (filter == Filter::bilinear) {
    return 1 - x;
  }
  if (filter == Filter::lanczos) {
    return sinc(x) * sinc(x / 3);
  }
  // The bicubic filter is the Catmull-Rom spline.
  return x < 1 ? (((1.5 * x) - 2.5) * x * x) + 1 : -0.5 * (((((x - 5) * x) + 8) * x) - 4);
}

void blend_rows(const Picture& input, const Taps& taps, const Picture& output) {
  for (int row = taps.output().begin; row < taps.output().end; ++row) {
    blend(input.row(taps.first(row)), input.stride, taps.weights(row), output.row(row),
          input.window.columns.length());
  }
}

/// Returns the span with room for `transpose` to write whole tiles.
Span in_tiles(Span span) { return {.begin = span.begin, .end = span.end + 3}; }

/// Resamples horizontally. Each strip is transposed, so that one kernel serves both directions.
Picture blend_columns(const Picture& input, const Taps& taps, Scratch& scratch) {
  constexpr Span kStrip{.begin = 0, .end = 2 * kLanes};
  const auto rows = input.window.rows;
  auto output = scratch.take({.rows = in_tiles(rows), .columns = taps.output()});
  output.window.rows = rows;
  const auto turned = scratch.take({.rows = in_tiles(taps.input()), .columns = kStrip});
  const auto blended = scratch.take({.rows = taps.output(), .columns = kStrip});
  for (int top = rows.begin; top < rows.end; top += kStrip.end) {
    const int height = std::min(kStrip.end, rows.end - top);
    transpose(input.at(top, taps.input().begin), input.stride, turned.data, turned.stride, height,
              taps.input().length());
    blend_rows(turned, taps, blended);
    transpose(blended.data, blended.stride, output.row(top), output.stride, taps.output().length(),
              height);
  }
  return output;
}

}  // namespace

Taps::Taps(int input_length, int output_length, Span wanted, Filter filter)
    : output_(wanted), shrinkage_(input_length - output_length) {
  const double scale = static_cast<double>(input_length) / output_length;
  reads_.reserve(wanted.length());
  if (shrinkage_ == 0 || filter == Filter::nearest) {
    pick_nearest(scale, input_length);
  } else {
    weigh(scale, input_length, filter);
  }
  input_ = {.begin = reads_.front().begin, .end = reads_.back().end};
}

void Taps::pick_nearest(double scale, int input_length) {
  // Summing instead of multiplying makes a centre on a pixel's border round as in Pillow.
  double centre = scale / 2;
  for (int position = 0; position < output_.end; ++position) {
    if (position >= output_.begin) {
      const int nearest = std::min(static_cast<int>(centre), input_length - 1);
      reads_.push_back({.begin = nearest, .end = nearest + 1});
    }
    centre += scale;
  }
  weights_.assign(reads_.size(), kOne);
}

void Taps::weigh(double scale, int input_length, Filter filter) {
  const double stretch = std::max(1.0, scale);  // Shrinking widens the filter, to antialias.
  const double reach = radius_of(filter) * stretch;
  const double per_pixel = 1 / stretch;
  pitch_ = (2 * static_cast<std::size_t>(std::ceil(reach))) + 1;
  weights_.resize(pitch_ * output_.length());
  std::vector<double> exact(pitch_);
  for (int position = output_.begin; position < output_.end; ++position) {
    const double centre = (position + 0.5) * scale;
    const auto border = [&](double offset) {
      return static_cast<int>(std::clamp<double>(centre + offset + 0.5, 0, input_length));
    };
    const Span read{.begin = border(-reach), .end = border(reach)};
    double total = 0;
    for (int i = 0; i < read.length(); ++i) {
      total += exact[i] = response(filter, (read.begin + i - centre + 0.5) * per_pixel);
    }
    auto* fixed = &weights_[reads_.size() * pitch_];
    for (int i = 0; i < read.length(); ++i) {
      const double weight = exact[i] / total * kOne;
      fixed[i] = static_cast<std::int32_t>(weight + std::copysign(0.5, weight));
    }
    reads_.push_back(read);
  }
}

Picture resample(const Picture& input, const Taps& rows, const Taps& columns,
                 bool always_across_first, Scratch& scratch) {
  const auto across = [&](const Picture& from) {
    return columns.shrinkage() == 0 ? from : blend_columns(from, columns, scratch);
  };
  const auto down = [&](const Picture& from) {
    const auto output = scratch.take({.rows = rows.output(), .columns = from.window.columns});
    blend_rows(from, rows, output);
    return output;
  };
  if (rows.shrinkage() == 0) {
    return across(input);
  }
  const bool down_first =
      !always_across_first && rows.shrinkage() > std::max(0, 2 * columns.shrinkage());
  return down_first ? across(down(input)) : down(across(input));
}

}  // namespace autotrainer::image
