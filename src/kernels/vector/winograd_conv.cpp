// Computes a convolution in tiles of 4x4 outputs, by Winograd's minimal filtering.
//
// The inputs of each tile and the filters are taken to a square of points. There the convolution is
// one matrix product for each point. A 4x4 filter with a stride of 2 is four 2x2 filters, one for
// each phase of odd or even rows and columns, and the phases count as further input channels.

#include <atomic>
#include <vector>

#include "kernels/vector/conv.h"
#include "kernels/vector/product.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/vector/winograd_conv.cpp"
#include <hwy/foreach_target.h>

#include "kernels/vector/winograd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace autotrainer::kernels::HWY_NAMESPACE {
namespace {

constexpr Index kTile = 4;

/// One matrix for each point.
struct Points {
  Points(Index side, Index rows, Index columns)
      : row_stride(spread_stride(columns)),
        point_stride(spread_stride(rows * row_stride)),
        memory(rows > 0 ? side * side * point_stride : 0) {}

  Rows at(Index point) const { return {memory.data() + (point * point_stride), row_stride}; }

  Index row_stride;
  Index point_stride;
  Scratch memory;
};

/// The pixels of one tile in one phase.
struct Tile {
  Index first;  ///< The offset of its first pixel, which may lie in the padding.
  Index row_step;
  Index column_step;
  Share rows;  ///< Those that lie inside the image.
  Share columns;

  Index offset(Index row, Index column) const {
    return first + (row * row_step) + (column * column_step);
  }
  bool holds(Index row, Index column) const {
    return row >= rows.begin && row < rows.end && column >= columns.begin && column < columns.end;
  }
};

/// The input or the output images of a convolution, covered by tiles.
struct TiledImages {
  static TiledImages inputs_of(const ConvShape& shape) {
    return {.rows = shape.rows, .columns = shape.columns, .channels = shape.in_channels};
  }
  static TiledImages outputs_of(const ConvShape& shape) {
    const auto plain = [](const Axis& axis) {
      return Axis{.size = axis.outputs, .outputs = axis.outputs};
    };
    return {
        .rows = plain(shape.rows), .columns = plain(shape.columns), .channels = shape.out_channels};
  }

  Index phases() const { return rows.stride * rows.stride; }
  Index tiles_of_image() const {
    return divide_up(rows.outputs, kTile) * divide_up(columns.outputs, kTile);
  }

  Tile tile(Index number, Index phase) const {
    const Index across = divide_up(columns.outputs, kTile);
    const Index shift = rows.stride - 1;  // The stride is 1 or 2.
    const Index row = rows.source(number % tiles_of_image() / across * kTile, phase >> shift);
    const Index column = columns.source(number % across * kTile, phase & shift);
    const auto inside = [&](Index first, Index size) {
      return Share{.begin = (shift - first) >> shift, .end = (size + shift - first) >> shift};
    };
    return {.first = ((((number / tiles_of_image() * rows.size) + row) * columns.size) + column) *
                     channels,
            .row_step = rows.stride * columns.size * channels,
            .column_step = rows.stride * channels,
            .rows = inside(row, rows.size),
            .columns = inside(column, columns.size)};
  }

  Axis rows;
  Axis columns;
  Index channels;
};

/// Calls `visit(tile, its values at the first point, channel, lanes)` for these tiles and channels.
template <typename Visit>
HWY_INLINE void for_each_tile_vector(const TiledImages images, Share block, Share own,
                                     Share channels, const Points& points, Visit visit) {
  for (Index number = own.begin; number < own.end; ++number) {
    for (Index phase = 0; phase < images.phases(); ++phase) {
      const Tile tile = images.tile(block.begin + number, phase);
      float* values = points.at(0).row(number) + (phase * images.channels);
      for_each_vector(channels.size(), [&](Index i, auto lanes) VECTOR_LAMBDA {
        visit(tile, values + channels.begin + i, channels.begin + i, lanes);
      });
    }
  }
}

/// The passes of a convolution whose filters have `kTaps` taps a side in each phase.
template <Index kTaps>
class Winograd {
 public:
  explicit Winograd(const ConvShape& shape)
      : shape_(shape),
        inputs_(TiledImages::inputs_of(shape)),
        outputs_(TiledImages::outputs_of(shape)),
        depth_(inputs_.phases() * shape.in_channels),
        cost_(cost_of_product(kSide * kSide, depth_, shape.out_channels)) {
    // With small filters each thread takes its own images through all steps, within its cache. With
    // large ones, or few images, all threads share each step of a larger block.
    constexpr Index kSmallFilters = Index{96} * 96;
    constexpr Index kOwnFloats = Index{64} * 1024;
    constexpr Index kSharedFloats = Index{2048} * 1024;
    const Index tiles = shape.images * inputs_.tiles_of_image();
    const Index threads = parts_for(tiles, tiles * cost_);
    const bool is_own =
        depth_ * shape.out_channels <= kSmallFilters && shape.divides_among(threads);
    parts_ = is_own ? threads : 1;
    const Index fitting =
        (is_own ? kOwnFloats : kSharedFloats) / (kSide * kSide * (depth_ + shape.out_channels));
    block_size_ = std::min(round_up(fitting + 1, 24), divide_up(tiles, parts_));
  }

  bool forward(const ConvForward& data) const {
    const Index channels = shape_.out_channels;
    const Scratch turned(shape_.taps() * shape_.in_channels * channels);
    transpose_each(data.weight, 1, channels, shape_.taps() * shape_.in_channels, turned.data());
    const Points filters = filters_to_points(turned.data(), /*is_turned=*/true);
    std::atomic<bool> finite = true;
    in_parts(parts_, shape_.images, [&](Share images) {
      const Points inputs(kSide, block_size_, depth_);
      const Points outputs(kSide, block_size_, channels);
      for_each_block(images, [&](Share block) {
        to_points<kSide, 6, InputToPoints>(inputs_, data.input, block, inputs);
        multiply_points(block, [&](Index point) {
          return Product{.rows = block.size(),
                         .columns = channels,
                         .depth = depth_,
                         .left = inputs.at(point).read(),
                         .right = filters.at(point).read(),
                         .out = outputs.at(point)};
        });
        if (!write_outputs(outputs, block, data)) {
          finite = false;
        }
      });
    });
    return finite;
  }

  bool backward(const ConvBackward& data) const {
    const Points filters =
        data.grad_input != nullptr ? filters_to_points(data.weight, false) : Points(kSide, 0, 0);
    std::vector<Points> sums;
    for (Index part = 0; data.grad_weight != nullptr && part < parts_; ++part) {
      sums.emplace_back(kSide, shape_.out_channels, depth_);
    }
    std::atomic<bool> finite = true;
    in_parts(parts_, shape_.images, [&](Share images) {
      const Points inputs(kSide, block_size_, depth_);
      const Points grads(kSide, block_size_, shape_.out_channels);
      for_each_block(images, [&](Share block) {
        to_points<kTile, kTile, OutputToPoints>(outputs_, data.grad_output, block, grads);
        if (data.grad_weight != nullptr) {
          to_points<kSide, 6, InputToPoints>(inputs_, data.input, block, inputs);
          add_to_filters(grads, inputs, block, block.begin == first_tile(images),
                         sums[images.part]);
        }
        if (data.grad_input != nullptr &&
            !add_to_inputs(grads, filters, block, inputs, data.grad_input)) {
          finite = false;
        }
      });
    });
    return finite && (sums.empty() || write_filters(sums, data.grad_weight));
  }

 private:
  static constexpr Index kSide = kTile + kTaps - 1;

  Index first_tile(Share images) const { return images.begin * inputs_.tiles_of_image(); }

  void for_each_block(Share images, SharedWork work) const {
    const Index end = images.end * inputs_.tiles_of_image();
    for (Index first = first_tile(images); first < end; first += block_size_) {
      work({.begin = first, .end = std::min(end, first + block_size_)});
    }
  }

  template <typename MakeProduct>
  void multiply_points(Share block, MakeProduct product_at) const {
    in_parallel(kSide * kSide, block.size() * cost_, [&](Share own) {
      for (Index point = own.begin; point < own.end; ++point) {
        multiply(product_at(point));
      }
    });
  }

  /// Takes squares of `kIn` pixels to the points, where each tile becomes a row.
  template <Index kIn, Index kTaken, typename Transform>
  void to_points(const TiledImages& images, const float* data, Share block,
                 const Points& to) const {
    const Index floats = block.size() * kSide * kSide * images.phases() * images.channels;
    in_parallel(block.size(), floats, [&](Share own) HWY_ATTR {
      const Index stride = to.point_stride;
      for_each_tile_vector(images, block, own, {.end = images.channels}, to,
                           [&](const Tile tile, float* out, Index i, auto lanes) VECTOR_LAMBDA {
                             const bool is_whole = tile.holds(0, 0) && tile.holds(kIn - 1, kIn - 1);
                             transform_square<kIn, kTaken, kSide>(
                                 Transform(),
                                 [&](Index row, Index column) VECTOR_LAMBDA {
                                   return is_whole || tile.holds(row, column)
                                              ? lanes.load(data + tile.offset(row, column) + i)
                                              : zeros();
                                 },
                                 [&](Index row, Index column, Vector values) VECTOR_LAMBDA {
                                   lanes.store(values, out + (((row * kSide) + column) * stride));
                                 });
                           });
    });
  }

  /// Takes tiles from the points, and calls `write(values, offset, channel, lanes)` for each of
  /// their pixels. Returns whether all were finite.
  template <Index kOut, typename Transform, typename Write>
  static HWY_INLINE bool from_points(const Points& from, const TiledImages& images, Share block,
                                     Share own, Share channels, Write write) {
    const Index stride = from.point_stride;
    auto marks = zeros();
    for_each_tile_vector(images, block, own, channels, from,
                         [&](const Tile tile, const float* in, Index i, auto lanes) VECTOR_LAMBDA {
                           const bool is_whole = tile.holds(0, 0) && tile.holds(kOut - 1, kOut - 1);
                           transform_square<kSide, 6, kOut>(
                               Transform(),
                               [&](Index row, Index column) VECTOR_LAMBDA {
                                 return lanes.load(in + (((row * kSide) + column) * stride));
                               },
                               [&](Index row, Index column, Vector values) VECTOR_LAMBDA {
                                 if (is_whole || tile.holds(row, column)) {
                                   marks = hn::Or(marks, hn::Sub(values, values));
                                   write(values, tile.offset(row, column) + i, i, lanes);
                                 }
                               });
                         });
    return sum_of(marks) == 0;
  }

  bool write_outputs(const Points& from, Share block, const ConvForward data) const {
    std::atomic<bool> finite = true;
    in_parallel(block.size(), block.size() * kSide * kSide * outputs_.channels,
                [&](Share own) HWY_ATTR {
                  const auto write = [data](Vector values, Index offset, Index i,
                                            auto lanes) VECTOR_LAMBDA {
                    lanes.store(data.bias != nullptr ? values + lanes.load(data.bias + i) : values,
                                data.output + offset);
                  };
                  if (!from_points<kTile, PointsToOutput>(from, outputs_, block, own,
                                                          {.end = outputs_.channels}, write)) {
                    finite = false;
                  }
                });
    return finite;
  }

  /// Input tiles overlap, so the threads share their channels. A block clears the images that begin
  /// in it.
  bool add_to_inputs(const Points& grads, const Points& filters, Share block, const Points& inputs,
                     float* grad_input) const {
    multiply_points(block, [&](Index point) {
      return Product{.rows = block.size(),
                     .columns = depth_,
                     .depth = shape_.out_channels,
                     .left = grads.at(point).read(),
                     .right = filters.at(point).read(),
                     .out = inputs.at(point)};
    });
    const Index channels = shape_.in_channels;
    const Index image_floats = shape_.in_pixels() * channels;
    const Index begin = divide_up(block.begin, inputs_.tiles_of_image()) * image_floats;
    const Index count = (divide_up(block.end, inputs_.tiles_of_image()) * image_floats) - begin;
    in_parallel(count, count,
                [&](Share own) { std::fill_n(grad_input + begin + own.begin, own.size(), 0.0F); });
    constexpr Index kRun = 32;
    std::atomic<bool> finite = true;
    in_parallel(
        divide_up(channels, kRun), block.size() * kSide * kSide * depth_, [&](Share own) HWY_ATTR {
          const auto add = [grad_input](Vector values, Index offset, Index,
                                        auto lanes) VECTOR_LAMBDA {
            lanes.store(lanes.load(grad_input + offset) + values, grad_input + offset);
          };
          const Share run{.begin = own.begin * kRun, .end = std::min(channels, own.end * kRun)};
          if (!from_points<kSide, PointsToInput>(inputs, inputs_, block, {.end = block.size()}, run,
                                                 add)) {
            finite = false;
          }
        });
    return finite;
  }

  void add_to_filters(const Points& grads, const Points& inputs, Share block, bool is_first,
                      const Points& sums) const {
    multiply_points(block, [&](Index point) {
      return Product{.rows = shape_.out_channels,
                     .columns = depth_,
                     .depth = block.size(),
                     .left = grads.at(point).read().transposed(),
                     .right = inputs.at(point).read(),
                     .out = sums.at(point),
                     .start = is_first ? Matrix{} : sums.at(point).read()};
    });
  }

  /// Returns the tap of the whole filter that is at this place in a phase's filter.
  static constexpr Index tap_of(Index phase, Index row, Index column) {
    return kTaps == 3 ? (row * 3) + column
                      : (((2 * row) + (phase / 2)) * 4) + (2 * column) + (phase % 2);
  }

  /// The weights are an (output, tap, input) array, or if turned a (tap, input, output) one. Each
  /// point's matrix has the same channels innermost.
  Points filters_to_points(const float* weights, bool is_turned) const {
    const Index inputs = shape_.in_channels;
    const Index rows = is_turned ? inputs : shape_.out_channels;
    const Index columns = is_turned ? shape_.out_channels : inputs;
    const Matrix taps = is_turned ? Matrix{weights, columns, rows * columns}
                                  : Matrix{weights, shape_.taps() * columns, columns};
    Points points = is_turned ? Points(kSide, depth_, columns) : Points(kSide, rows, depth_);
    in_parallel(rows * inputs_.phases(), 16 * cost_, [&](Share own) HWY_ATTR {
      const Index stride = points.point_stride;
      for (Index number = own.begin; number < own.end; ++number) {
        const Index line = number / inputs_.phases();
        const Index phase = number % inputs_.phases();
        float* out = is_turned ? points.at(0).row((phase * inputs) + line)
                               : points.at(0).row(line) + (phase * inputs);
        for_each_vector(columns, [&](Index i, auto lanes) VECTOR_LAMBDA {
          transform_square<kTaps, 3, kSide>(
              FilterToPoints(),
              [&](Index row, Index column) VECTOR_LAMBDA {
                return lanes.load(taps.from(line, tap_of(phase, row, column)).data + i);
              },
              [&](Index row, Index column, Vector values) VECTOR_LAMBDA {
                lanes.store(values, out + (((row * kSide) + column) * stride) + i);
              });
        });
      }
    });
    return points;
  }

  /// Adds up the threads' gradients at the points, and takes them back to the filters.
  bool write_filters(const std::vector<Points>& parts, float* filters) const {
    const Index inputs = shape_.in_channels;
    in_parallel(shape_.out_channels * inputs_.phases(), 16 * cost_, [&](Share own) HWY_ATTR {
      for (Index number = own.begin; number < own.end; ++number) {
        const Index filter = number / inputs_.phases();
        const Index phase = number % inputs_.phases();
        for_each_vector(inputs, [&](Index i, auto lanes) VECTOR_LAMBDA {
          transform_square<kSide, 6, kTaps>(
              PointsToFilter(),
              [&](Index row, Index column) VECTOR_LAMBDA {
                auto sum = zeros();
                for (const auto& part : parts) {
                  sum += lanes.load(part.at((row * kSide) + column).row(filter) + (phase * inputs) +
                                    i);
                }
                return sum;
              },
              [&](Index row, Index column, Vector values) VECTOR_LAMBDA {
                const Index tap = (filter * shape_.taps()) + tap_of(phase, row, column);
                lanes.store(values, filters + (tap * inputs) + i);
              });
        });
      }
    });
    return is_finite(filters, shape_.taps() * inputs * shape_.out_channels);
  }

  ConvShape shape_;
  TiledImages inputs_;
  TiledImages outputs_;
  Index depth_;  ///< The input channels of all phases.
  Index cost_;   ///< That of one tile.
  Index parts_ = 1;
  Index block_size_ = 1;
};

}  // namespace

bool forward_in_tiles(const ConvShape& shape, const ConvForward& data) {
  return shape.rows.stride == 1 ? Winograd<3>(shape).forward(data)
                                : Winograd<2>(shape).forward(data);
}

bool backward_in_tiles(const ConvShape& shape, const ConvBackward& data) {
  return shape.rows.stride == 1 ? Winograd<3>(shape).backward(data)
                                : Winograd<2>(shape).backward(data);
}

}  // namespace autotrainer::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace autotrainer::kernels {

HWY_EXPORT(forward_in_tiles);
HWY_EXPORT(backward_in_tiles);

namespace {

bool winograd_forward(const ConvShape& shape, const ConvForward& data) {
  return HWY_DYNAMIC_DISPATCH(forward_in_tiles)(shape, data);
}

bool winograd_backward(const ConvShape& shape, const ConvBackward& data) {
  return HWY_DYNAMIC_DISPATCH(backward_in_tiles)(shape, data);
}

}  // namespace

const ConvAlgorithm kWinogradConv{.forward = winograd_forward, .backward = winograd_backward};

bool suits_winograd(const ConvShape& shape) {
  const Index stride = shape.rows.stride;
  const auto fits = [&](const Axis& axis) {
    return axis.stride == stride && axis.kernel == 2 + stride && axis.dilation == 1 &&
           axis.size >= 4 && axis.outputs >= 4;
  };
  // Taking a filter to the points costs as much as using it on some tens of tiles.
  constexpr Index kTilesForFilter = 40;
  const Index tiles =
      shape.images * divide_up(shape.rows.outputs, 4) * divide_up(shape.columns.outputs, 4);
  const Index products = (stride == 1 ? 36 : 4 * 25) * (tiles + kTilesForFilter);
  return stride <= 2 && fits(shape.rows) && fits(shape.columns) &&
         std::min(shape.in_channels, shape.out_channels) >= 8 * stride &&
         5 * products < 4 * shape.taps() * shape.images * shape.out_pixels();
}

}  // namespace autotrainer::kernels
#endif
