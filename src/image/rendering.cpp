// Applies crops, pads, flips and resizes to decoded pixels, and writes the normalized result.

#include "image/rendering.h"

#include <algorithm>
#include <climits>
#include <span>

#include "image/row_kernels.h"

namespace autotrainer::image {
namespace {

std::span<const int> part_of(const AxisMap& map, Span span) {
  return std::span(map).subspan(span.begin, span.length());
}

/// Returns the span of input positions that a map reads. It is never empty, even where all is fill,
/// so that no later step has that case.
Span read_by(std::span<const int> map) {
  Span span{.begin = INT_MAX, .end = 1};
  for (const int position : map) {
    span.begin = std::min(span.begin, position < 0 ? INT_MAX : position);
    span.end = std::max(span.end, position + 1);
  }
  span.begin = std::min(span.begin, span.end - 1);
  return span;
}

Window read_by(const Stage& stage, const Window& wanted) {
  return {.rows = read_by(part_of(stage.rows, wanted.rows)),
          .columns = read_by(part_of(stage.columns, wanted.columns))};
}

Window whole(Size size) { return {.rows = {.end = size.height}, .columns = {.end = size.width}}; }

bool is_a_crop(std::span<const int> map) {
  const auto jumps = [](int a, int b) { return b != a + 1; };
  return map.front() >= 0 && std::ranges::adjacent_find(map, jumps) == map.end();
}

}  // namespace

Rendering::Rendering(Geometry geometry) : geometry_(std::move(geometry)) {
  const auto& stages = geometry_.stages;
  needed_ = read_by(stages.back(), whole(size()));
  for (auto stage = stages.rbegin() + 1; stage != stages.rend(); ++stage) {
    const auto [height, width] = stage->mapped();
    resizings_.push_back(
        {.rows = {height, stage->resized.height, needed_.rows, stage->filter},
         .columns = {width, stage->resized.width, needed_.columns, stage->filter}});
    const auto& [rows, columns] = resizings_.back();
    needed_ = read_by(*stage, {.rows = rows.input(), .columns = columns.input()});
  }
}

Picture Rendering::remap(const Picture& input, const Stage& stage, const Window& wanted,
                         Scratch& scratch) const {
  const auto rows = part_of(stage.rows, wanted.rows);
  const auto columns = part_of(stage.columns, wanted.columns);
  if (is_a_crop(rows) && is_a_crop(columns)) {
    return {.data = input.at(rows[0], columns[0]), .stride = input.stride, .window = wanted};
  }
  const auto output = scratch.take(wanted);
  const auto fill = [&](int code) { return geometry_.fills[-1 - code]; };
  const int left = input.window.columns.begin;
  for (int y = 0; y < std::ssize(rows); ++y) {
    Pixel* out = output.row(wanted.rows.begin + y);
    if (const int row = rows[y]; row < 0) {
      std::ranges::transform(columns, out, [&](int column) { return fill(std::min(row, column)); });
    } else {
      const Pixel* in = input.row(row);
      std::ranges::transform(
          columns, out, [&](int column) { return column < 0 ? fill(column) : in[column - left]; });
    }
  }
  return output;
}

Picture Rendering::apply(Picture source, Scratch& scratch) const {
  auto stage = geometry_.stages.begin();
  for (auto step = resizings_.rbegin(); step != resizings_.rend(); ++step, ++stage) {
    const Window read{.rows = step->rows.input(), .columns = step->columns.input()};
    source = resample(remap(source, *stage, read, scratch), step->rows, step->columns, scratch);
  }
  return remap(source, *stage, whole(size()), scratch);
}

void write_planes(const Picture& picture, int channels, const Options& options, std::byte* out) {
  const auto [rows, columns] = picture.window;
  const auto row_bytes = bytes_of({.height = 1, .width = columns.length()}, 1, options.values);
  for (int channel = 0; channel < channels; ++channel) {
    const double mean = options.mean[channel % options.mean.size()];
    const double spread = options.std[channel % options.std.size()];
    const auto factor =
        static_cast<float>((options.values == Values::unit ? 1 / 255.0 : 1) / spread);
    const auto offset = static_cast<float>(-mean / spread);
    for (int row = rows.begin; row < rows.end; ++row, out += row_bytes) {
      const Pixel* pixels = picture.row(row);
      if (options.values == Values::bytes) {
        std::transform(pixels, pixels + columns.length(), out,
                       [&](Pixel pixel) { return static_cast<std::byte>(pixel >> (8 * channel)); });
      } else {
        to_floats(pixels, columns.length(), channel, factor, offset, reinterpret_cast<float*>(out));
      }
    }
  }
}

std::size_t bytes_of(Size size, int channels, Values values) {
  return (values == Values::bytes ? 1 : sizeof(float)) * channels * size.height * size.width;
}

}  // namespace autotrainer::image
