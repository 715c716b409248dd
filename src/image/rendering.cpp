// Applies crops, pads, flips and resizes to decoded pixels.

#include "image/rendering.h"

#include <algorithm>
#include <span>

namespace autotrainer::image {
namespace {

std::span<const int> part_of(const AxisMap& map, Span span) {
  return std::span(map).subspan(span.begin, span.length());
}

Window window_read_by(const Stage& stage, const Window& wanted) {
  return {.rows = read_by(part_of(stage.rows, wanted.rows)),
          .columns = read_by(part_of(stage.columns, wanted.columns))};
}

/// Returns whether the map reads consecutive pixels, forwards with a step of 1 or backwards with
/// -1.
bool is_a_run(std::span<const int> map, int step) {
  const auto jumps = [step](int a, int b) { return b != a + step; };
  return map.front() >= 0 && map.back() >= 0 && std::ranges::adjacent_find(map, jumps) == map.end();
}

}  // namespace

Rendering::Rendering(const Geometry& geometry) : geometry_(geometry) {
  const auto& stages = geometry_.stages;
  needed_ = window_read_by(stages.back(), whole(size()));
  for (auto stage = stages.rbegin() + 1; stage != stages.rend(); ++stage) {
    const auto [height, width] = stage->mapped();
    resizings_.push_back(
        {.rows = {height, stage->resized.height, needed_.rows, stage->filter},
         .columns = {width, stage->resized.width, needed_.columns, stage->filter}});
    const auto& [rows, columns] = resizings_.back();
    needed_ = window_read_by(*stage, {.rows = rows.input(), .columns = columns.input()});
  }
}

Picture Rendering::remap(const Picture& input, const Stage& stage, const Window& wanted,
                         Scratch& scratch) const {
  const auto rows = part_of(stage.rows, wanted.rows);
  const auto columns = part_of(stage.columns, wanted.columns);
  if (is_a_run(rows, 1) && is_a_run(columns, 1)) {
    return {.data = input.at(rows[0], columns[0]), .stride = input.stride, .window = wanted};
  }
  const auto output = scratch.take(wanted);
  const auto fill = [&](int code) { return geometry_.fills[-1 - code]; };
  const int left = input.window.columns.begin;
  const bool is_mirrored = is_a_run(columns, -1);
  for (int y = 0; y < std::ssize(rows); ++y) {
    Pixel* out = output.row(wanted.rows.begin + y);
    if (const int row = rows[y]; row < 0) {
      std::ranges::transform(columns, out, [&](int column) { return fill(std::min(row, column)); });
    } else if (is_mirrored) {
      const Pixel* first = input.at(row, columns.back());
      std::reverse_copy(first, first + columns.size(), out);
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
    source = resample(remap(source, *stage, read, scratch), step->rows, step->columns,
                      stage->always_across_first, scratch);
  }
  return remap(source, *stage, whole(size()), scratch);
}

}  // namespace autotrainer::image
