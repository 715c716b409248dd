// Computes a convolution that filters each channel by itself, with a channel in each lane.

#include <vector>

#include "kernels/vector/conv.h"
#include "kernels/vector/matrix.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/vector/depthwise_conv.cpp"
#include <hwy/foreach_target.h>

#include "kernels/vector/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace autotrainer::kernels::HWY_NAMESPACE {
namespace {

/// A position that is read, and the tap that weighs it.
struct Term {
  Index source;
  Index tap;
};
using Terms = std::vector<Term>;

/// Positions along an axis that are written, and whose terms have the same taps.
struct Run {
  Index first;
  Index count;
  Terms terms;  ///< Those of the first position.
};

/// One axis of a pass, which goes from the input to the output, or back.
class Direction {
 public:
  Direction(const Axis& axis, bool is_back)
      : sources(is_back ? axis.outputs : axis.size),
        targets(is_back ? axis.size : axis.outputs),
        source_step(is_back ? 1 : axis.stride),
        target_step(is_back ? axis.stride : 1),
        terms(targets) {
    for (Index tap = 0; tap < axis.kernel; ++tap) {
      const Share outputs = axis.outputs_of(tap);
      for (Index output = outputs.begin; output < outputs.end; ++output) {
        const Index input = axis.source(output, tap);
        terms[is_back ? input : output].push_back({.source = is_back ? output : input, .tap = tap});
      }
    }
  }

  std::vector<Run> runs() const {
    std::vector<Run> all;
    for (Index phase = 0; phase < target_step; ++phase) {
      for (Index target = phase; target < targets; target += target_step) {
        if (target > phase &&
            std::ranges::equal(all.back().terms, terms[target], {}, &Term::tap, &Term::tap)) {
          ++all.back().count;
        } else {
          all.push_back({.first = target, .count = 1, .terms = terms[target]});
        }
      }
    }
    return all;
  }

  Index sources;
  Index targets;
  Index source_step;  ///< From one position of a run to the next.
  Index target_step;
  std::vector<Terms> terms;
};

/// Some pixels of a run in one row. Its terms and steps count floats.
struct Pixels {
  const Terms* terms;
  Index channels;
  Index source_step;
  Index target_step;
  ConvForward data;
};

/// Computes `kCount` pixels together, so that they share the loads of the weights.
template <Index kCount>
HWY_INLINE void filter_pixels(Pixels& pixels) {
  const ConvForward data = pixels.data;
  const Index source_step = pixels.source_step;
  const Index target_step = pixels.target_step;
  for_each_vector(pixels.channels, [&](Index i, auto lanes) VECTOR_LAMBDA {
    auto sums = copies_of<kCount>(data.bias != nullptr ? lanes.load(data.bias + i) : zeros());
    for (const Term& term : *pixels.terms) {
      const auto weights = lanes.load(data.weight + term.tap + i);
      const float* from = data.input + term.source + i;
      unrolled<kCount>([&](auto j) VECTOR_LAMBDA {
        sums[j] = hn::MulAdd(lanes.load(from + (j * source_step)), weights, sums[j]);
      });
    }
    unrolled<kCount>(
        [&](auto j) VECTOR_LAMBDA { lanes.store(sums[j], data.output + (j * target_step) + i); });
  });
  pixels.data.input += kCount * source_step;
  pixels.data.output += kCount * target_step;
}

void filter_run(Pixels pixels, Index count) {
  for (; count >= 6; count -= 6) {
    filter_pixels<6>(pixels);
  }
  for (; count >= 2; count -= 2) {
    filter_pixels<2>(pixels);
  }
  if (count == 1) {
    filter_pixels<1>(pixels);
  }
}

void filter(const ConvShape& shape, bool is_back, const ConvForward& data) {
  const Direction rows(shape.rows, is_back);
  const Direction columns(shape.columns, is_back);
  const auto runs = columns.runs();
  const Index channels = shape.in_channels;
  const Index lines = shape.images * rows.targets;
  in_parallel(lines, 2 * lines * columns.targets * channels, [&](Share own) {
    Terms terms;
    for (Index line = own.begin; line < own.end; ++line) {
      for (const Run& run : runs) {
        terms.clear();
        for (const Term& row : rows.terms[line % rows.targets]) {
          for (const Term& column : run.terms) {
            terms.push_back({.source = ((row.source * columns.sources) + column.source) * channels,
                             .tap = ((row.tap * shape.columns.kernel) + column.tap) * channels});
          }
        }
        auto moved = data;
        moved.input += line / rows.targets * rows.sources * columns.sources * channels;
        moved.output += ((line * columns.targets) + run.first) * channels;
        filter_run({.terms = &terms,
                    .channels = channels,
                    .source_step = columns.source_step * channels,
                    .target_step = columns.target_step * channels,
                    .data = moved},
                   run.count);
      }
    }
  });
}

/// Adds one line's part to the gradients of `kCount` neighbouring taps in a row of the filter.
template <Index kCount>
HWY_INLINE void add_to_taps(const Axis columns, Index channels, Index first_tap,
                            const ConvBackward line) {
  for_each_vector(channels, [&](Index i, auto lanes) VECTOR_LAMBDA {
    auto sums = copies_of<kCount>(zeros());
    for (Index output = 0; output < columns.outputs; ++output) {
      const auto grad = lanes.load(line.grad_output + (output * channels) + i);
      unrolled<kCount>([&](auto j) VECTOR_LAMBDA {
        if (const Index source = columns.source(output, first_tap + j); columns.holds(source)) {
          sums[j] = hn::MulAdd(grad, lanes.load(line.input + (source * channels) + i), sums[j]);
        }
      });
    }
    unrolled<kCount>([&](auto j) VECTOR_LAMBDA {
      float* to = line.grad_weight + ((first_tap + j) * channels) + i;
      lanes.store(lanes.load(to) + sums[j], to);
    });
  });
}

void add_to_tap_row(const Axis& columns, Index channels, const ConvBackward& line) {
  Index tap = 0;
  for (; tap + 3 <= columns.kernel && columns.kernel - tap != 4; tap += 3) {
    add_to_taps<3>(columns, channels, tap, line);
  }
  for (; tap + 2 <= columns.kernel; tap += 2) {
    add_to_taps<2>(columns, channels, tap, line);
  }
  if (tap < columns.kernel) {
    add_to_taps<1>(columns, channels, tap, line);
  }
}

void weight_gradient(const ConvShape& shape, const ConvBackward& data) {
  const Axis& rows = shape.rows;
  const Axis& columns = shape.columns;
  const Index channels = shape.in_channels;
  const Index lines = shape.images * rows.outputs;
  const Index parts = parts_for(lines, 2 * lines * columns.outputs * channels);
  const PartialSums partial(parts, shape.taps() * channels, data.grad_weight);
  in_parts(parts, lines, [&](Share own) {
    float* sums = partial.begin(own.part);
    for (Index line = own.begin; line < own.end; ++line) {
      const Share taps = rows.taps_of(line % rows.outputs);
      for (Index tap = taps.begin; tap < taps.end; ++tap) {
        const Index row = (line / rows.outputs * rows.size) + rows.source(line % rows.outputs, tap);
        add_to_tap_row(columns, channels,
                       {.grad_output = data.grad_output + (line * columns.outputs * channels),
                        .input = data.input + (row * columns.size * channels),
                        .grad_weight = sums + (tap * columns.kernel * channels)});
      }
    }
  });
  partial.finish();
}

}  // namespace

bool forward_by_channel(const ConvShape& shape, const ConvForward& data) {
  filter(shape, /*is_back=*/false, data);
  return is_finite(data.weight, shape.taps() * shape.in_channels);
}

bool backward_by_channel(const ConvShape& shape, const ConvBackward& data) {
  const Index weights = shape.taps() * shape.in_channels;
  if (data.grad_weight != nullptr) {
    weight_gradient(shape, data);
  }
  if (data.grad_input != nullptr) {
    filter(shape, /*is_back=*/true,
           {.input = data.grad_output, .weight = data.weight, .output = data.grad_input});
  }
  return is_finite(data.weight, data.grad_input != nullptr ? weights : 0) &&
         is_finite(data.grad_weight, data.grad_weight != nullptr ? weights : 0);
}

}  // namespace autotrainer::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace autotrainer::kernels {

HWY_EXPORT(forward_by_channel);
HWY_EXPORT(backward_by_channel);

namespace {

bool depthwise_forward(const ConvShape& shape, const ConvForward& data) {
  return HWY_DYNAMIC_DISPATCH(forward_by_channel)(shape, data);
}

bool depthwise_backward(const ConvShape& shape, const ConvBackward& data) {
  return HWY_DYNAMIC_DISPATCH(backward_by_channel)(shape, data);
}

}  // namespace

const ConvAlgorithm kDepthwiseConv{.forward = depthwise_forward, .backward = depthwise_backward};

}  // namespace autotrainer::kernels
#endif
