// Reduces windows with a channel in each lane. Planes are transposed for that, a few at a time.

#include "kernels/vector/windows.h"

#include <limits>

#include "kernels/vector/matrix.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/vector/windows.cpp"
#include <hwy/foreach_target.h>

#include "kernels/vector/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace autotrainer::kernels::HWY_NAMESPACE {
namespace {

/// One row of targets, in an image whose channels lie innermost.
struct Line {
  const float* image;
  Index channels;
  Index row;
  float* output;
  float* indices;  ///< It is null for sums.
};

void sum_line(const WindowedImages& shape, const Line line) {
  const auto& rows = shape.rows.of_targets[line.row];
  const Index row_floats = shape.columns.sources * line.channels;
  float* out = line.output;
  for (Index target = 0; target < shape.columns.targets(); ++target) {
    const auto& columns = shape.columns.of_targets[target];
    const float divisor = shape.rows.divisor_of(line.row) * shape.columns.divisor_of(target);
    for_each_vector(line.channels, [&](Index i, auto lanes) VECTOR_LAMBDA {
      auto sum = zeros();
      for (const auto& row : rows) {
        const float* from = line.image + (row.source * row_floats) + i;
        auto part = zeros();
        for (const auto& column : columns) {
          const auto values = lanes.load(from + (column.source * line.channels));
          part = hn::MulAdd(values, all(column.weight), part);
        }
        sum = hn::MulAdd(part, all(row.weight), sum);
      }
      lanes.store(divisor == 1 ? sum : sum / all(divisor), out + i);
    });
    out += line.channels;
  }
}

void maximize_line(const WindowedImages& shape, const Line line) {
  const auto& rows = shape.rows.of_targets[line.row];
  const Index width = shape.columns.sources;
  Index target = 0;
  for (const auto& columns : shape.columns.of_targets) {
    for_each_vector(line.channels, [&](Index i, auto lanes) VECTOR_LAMBDA {
      auto best = all(-std::numeric_limits<float>::infinity());
      auto index = all(static_cast<float>((rows[0].source * width) + columns[0].source));
      for (const auto& row : rows) {
        for (const auto& column : columns) {
          const Index pixel = (row.source * width) + column.source;
          const auto values = lanes.load(line.image + (pixel * line.channels) + i);
          const auto wins = hn::Or(hn::Gt(values, best), hn::IsNaN(values));
          best = hn::IfThenElse(wins, values, best);
          index = hn::IfThenElse(wins, all(static_cast<float>(pixel)), index);
        }
      }
      lanes.store(best, line.output + target + i);
      lanes.store(index, line.indices + target + i);
    });
    target += line.channels;
  }
}

void reduce_line(const WindowedImages& shape, const Line& line) {
  (line.indices != nullptr ? maximize_line : sum_line)(shape, line);
}

void widen(const float* indices, Index count, std::int64_t* wide) {
  for (Index i = 0; i < count; ++i) {
    wide[i] = static_cast<std::int32_t>(indices[i]);
  }
}

void reduce_pixels(const WindowedImages& shape, Share lines, const float* input, float* output,
                   std::int64_t* indices) {
  const Index height = shape.rows.targets();
  const Index image_floats = shape.rows.sources * shape.columns.sources * shape.channels;
  const Index line_floats = shape.columns.targets() * shape.channels;
  const Scratch narrow(indices != nullptr ? line_floats : 0);
  for (Index line = lines.begin; line < lines.end; ++line) {
    reduce_line(shape, {.image = input + (line / height * image_floats),
                        .channels = shape.channels,
                        .row = line % height,
                        .output = output + (line * line_floats),
                        .indices = narrow.data()});
    if (indices != nullptr) {
      widen(narrow.data(), line_floats, indices + (line * line_floats));
    }
  }
}

void reduce_planes(const WindowedImages& shape, Share planes, const float* input, float* output,
                   std::int64_t* indices) {
  constexpr Index kCachedFloats = Index{32} * 1024;
  const Index sources = shape.rows.sources * shape.columns.sources;
  const Index targets = shape.rows.targets() * shape.columns.targets();
  const Index fitting = std::clamp<Index>(kCachedFloats / (sources + targets) / kLanes, 1, 4);
  const Index most = std::min(planes.size(), fitting * kLanes);
  const Scratch image(most * std::max(sources, indices != nullptr ? targets : 0));
  const Scratch results(most * targets);
  const Scratch narrow(indices != nullptr ? most * targets : 0);
  for (Index first = planes.begin; first < planes.end; first += most) {
    const Index count = std::min(most, planes.end - first);
    copy_matrix({input + (first * sources), 1, sources}, sources, count, {image.data(), count});
    for (Index row = 0; row < shape.rows.targets(); ++row) {
      const Index offset = row * shape.columns.targets() * count;
      reduce_line(shape, {.image = image.data(),
                          .channels = count,
                          .row = row,
                          .output = results.data() + offset,
                          .indices = indices != nullptr ? narrow.data() + offset : nullptr});
    }
    copy_matrix({results.data(), 1, count}, count, targets, {output + (first * targets), targets});
    if (indices != nullptr) {
      copy_matrix({narrow.data(), 1, count}, count, targets, {image.data(), targets});
      widen(image.data(), count * targets, indices + (first * targets));
    }
  }
}

}  // namespace

void reduce_windows(const WindowedImages& shape, const float* input, float* output,
                    std::int64_t* indices) {
  const Index planes = shape.images * shape.channels;
  const Index pixels = (shape.rows.sources * shape.columns.sources) +
                       (shape.rows.targets() * shape.columns.targets());
  const bool by_lines = shape.are_channels_innermost;
  in_parallel(by_lines ? shape.images * shape.rows.targets() : planes, planes * pixels,
              [&](Share own) {
                (by_lines ? reduce_pixels : reduce_planes)(shape, own, input, output, indices);
              });
}

}  // namespace autotrainer::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace autotrainer::kernels {

HWY_EXPORT(reduce_windows);

Windows Windows::transposed() const {
  Windows back{.sources = targets(), .of_targets = std::vector<std::vector<Term>>(sources)};
  for (Index target = 0; target < targets(); ++target) {
    for (const Term& term : of_targets[target]) {
      back.of_targets[term.source].push_back(
          {.source = target, .weight = term.weight / divisor_of(target)});
    }
  }
  return back;
}

void sum_windows(const WindowedImages& shape, const float* input, float* output) {
  HWY_DYNAMIC_DISPATCH(reduce_windows)(shape, input, output, nullptr);
}

void maximize_windows(const WindowedImages& shape, const float* input, float* output,
                      std::int64_t* indices) {
  HWY_DYNAMIC_DISPATCH(reduce_windows)(shape, input, output, indices);
}

}  // namespace autotrainer::kernels
#endif
