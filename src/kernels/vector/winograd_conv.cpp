// Computes a 3x3 convolution by Winograd's minimal filtering, F(4x4, 3x3), as Lavin and Gray
// describe it in "Fast Algorithms for Convolutional Neural Networks".
//
// Tiles of 6x6 inputs and the filters are each taken to 36 points. There the convolution is one
// matrix product for each point, whose results give tiles of 4x4 outputs.

#include <atomic>
#include <vector>

#include "kernels/vector/conv.h"
#include "kernels/vector/product.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/vector/winograd_conv.cpp"
#include <hwy/foreach_target.h>

#include "kernels/vector/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace autotrainer::kernels::HWY_NAMESPACE {
namespace {

constexpr Index kTile = 4;
constexpr Index kSide = 6;
constexpr Index kPoints = kSide * kSide;

// The polynomials are evaluated at 0, ±kA, ±kB and infinity. These round far less than 1 and 2.
constexpr float kA = 0.625F;
constexpr float kB = 1.5F;
constexpr float kAA = kA * kA;
constexpr float kBB = kB * kB;
constexpr float kScaleAtZero = 1 / (kAA * kBB);
constexpr float kScaleAtA = 1 / (2 * kAA * (kAA - kBB));
constexpr float kScaleAtB = 1 / (2 * kBB * (kBB - kAA));

HWY_INLINE Vector scaled_add(float factor, Vector x, Vector y) {
  return hn::MulAdd(all(factor), x, y);
}

struct InputToPoints {
  HWY_INLINE Vectors<6> operator()(const Vectors<6>& d) const {
    const auto even_a = scaled_add(-kBB, d[2], d[4]);
    const auto odd_a = scaled_add(-kBB, d[1], d[3]);
    const auto even_b = scaled_add(-kAA, d[2], d[4]);
    const auto odd_b = scaled_add(-kAA, d[1], d[3]);
    return {scaled_add(kAA * kBB, d[0], scaled_add(-kAA - kBB, d[2], d[4])),
            scaled_add(kA, odd_a, even_a),
            scaled_add(-kA, odd_a, even_a),
            scaled_add(kB, odd_b, even_b),
            scaled_add(-kB, odd_b, even_b),
            scaled_add(kAA * kBB, d[1], scaled_add(-kAA - kBB, d[3], d[5]))};
  }
};

struct FilterToPoints {
  HWY_INLINE Vectors<6> operator()(const Vectors<3>& g) const {
    const auto even_a = all(kScaleAtA) * scaled_add(kAA, g[2], g[0]);
    const auto even_b = all(kScaleAtB) * scaled_add(kBB, g[2], g[0]);
    return {all(kScaleAtZero) * g[0],
            scaled_add(kA * kScaleAtA, g[1], even_a),
            scaled_add(-kA * kScaleAtA, g[1], even_a),
            scaled_add(kB * kScaleAtB, g[1], even_b),
            scaled_add(-kB * kScaleAtB, g[1], even_b),
            g[2]};
  }
};

struct PointsToOutput {
  HWY_INLINE Vectors<4> operator()(const Vectors<6>& m) const {
    const auto even_a = m[1] + m[2];
    const auto odd_a = m[1] - m[2];
    const auto even_b = m[3] + m[4];
    const auto odd_b = m[3] - m[4];
    return {m[0] + even_a + even_b, scaled_add(kA, odd_a, all(kB) * odd_b),
            scaled_add(kAA, even_a, all(kBB) * even_b),
            scaled_add(kA * kAA, odd_a, scaled_add(kB * kBB, odd_b, m[5]))};
  }
};

/// The transpose of PointsToOutput, for the gradient of the weights.
struct OutputToPoints {
  HWY_INLINE Vectors<6> operator()(const Vectors<4>& y) const {
    const auto even_a = scaled_add(kAA, y[2], y[0]);
    const auto odd_a = scaled_add(kAA, y[3], y[1]);
    const auto even_b = scaled_add(kBB, y[2], y[0]);
    const auto odd_b = scaled_add(kBB, y[3], y[1]);
    return {y[0],
            scaled_add(kA, odd_a, even_a),
            scaled_add(-kA, odd_a, even_a),
            scaled_add(kB, odd_b, even_b),
            scaled_add(-kB, odd_b, even_b),
            y[3]};
  }
};

/// The transpose of FilterToPoints.
struct PointsToFilter {
  HWY_INLINE Vectors<3> operator()(const Vectors<6>& u) const {
    const auto even_a = all(kScaleAtA) * (u[1] + u[2]);
    const auto even_b = all(kScaleAtB) * (u[3] + u[4]);
    return {scaled_add(kScaleAtZero, u[0], even_a + even_b),
            scaled_add(kA * kScaleAtA, u[1] - u[2], all(kB * kScaleAtB) * (u[3] - u[4])),
            scaled_add(kAA, even_a, scaled_add(kBB, even_b, u[5]))};
  }
};

/// Applies a transform to the columns of a square, and then to its rows.
template <Index kIn, Index kOut, typename Transform, typename Load, typename Store>
HWY_INLINE void transform_square(Transform transform, Load load, Store store) {
  std::array<Vectors<kOut>, kIn> columns;
  for (Index column = 0; column < kIn; ++column) {
    Vectors<kIn> line;
    unrolled<kIn>([&](auto row) VECTOR_LAMBDA { line[row] = load(row, column); });
    columns[column] = transform(line);
  }
  for (Index row = 0; row < kOut; ++row) {
    Vectors<kIn> line;
    unrolled<kIn>([&](auto column) VECTOR_LAMBDA { line[column] = columns[column][row]; });
    const auto result = transform(line);
    unrolled<kOut>([&](auto column) VECTOR_LAMBDA { store(row, column, result[column]); });
  }
}

/// One matrix for each point.
struct Points {
  Points(Index rows, Index columns)
      : row_stride(spread_stride(columns)),
        point_stride(spread_stride(rows * row_stride)),
        memory(kPoints * point_stride) {}

  Rows at(Index point) const { return {memory.data() + (point * point_stride), row_stride}; }

  Index row_stride;
  Index point_stride;
  Scratch memory;
};

/// A batch of images that is covered by tiles, the first of which begins in the padding.
struct TiledImages {
  Index height;
  Index width;
  Index channels;
  Index tile_rows;
  Index tile_columns;
  Index row_padding = 0;
  Index column_padding = 0;

  /// The pixels of one tile that lie inside its image.
  struct Tile {
    Index offset;  ///< That of its first pixel, which may lie outside.
    Share rows;
    Share columns;

    bool holds(Index row, Index column) const {
      return row >= rows.begin && row < rows.end && column >= columns.begin && column < columns.end;
    }
  };

  Tile tile(Index number) const {
    const Index image = number / (tile_rows * tile_columns);
    const Index row = (number / tile_columns % tile_rows * kTile) - row_padding;
    const Index column = (number % tile_columns * kTile) - column_padding;
    return {.offset = offset_of((image * height) + row, column),
            .rows = {.begin = -row, .end = height - row},
            .columns = {.begin = -column, .end = width - column}};
  }
  Index offset_of(Index row, Index column) const { return ((row * width) + column) * channels; }
};

TiledImages outputs_of(const ConvShape& shape) {
  return {.height = shape.rows.outputs,
          .width = shape.columns.outputs,
          .channels = shape.out_channels,
          .tile_rows = divide_up(shape.rows.outputs, kTile),
          .tile_columns = divide_up(shape.columns.outputs, kTile)};
}

TiledImages inputs_of(const ConvShape& shape) {
  auto images = outputs_of(shape);
  images.height = shape.rows.size;
  images.width = shape.columns.size;
  images.channels = shape.in_channels;
  images.row_padding = shape.rows.padding;
  images.column_padding = shape.columns.padding;
  return images;
}

/// Takes squares of `kIn` pixels to the points, where each tile becomes a row.
template <Index kIn, typename Transform>
void tiles_to_points(const TiledImages& images, const float* data, Share tiles, const Points& to) {
  in_parallel(tiles.size(), tiles.size() * kPoints * images.channels, [&](Share own) HWY_ATTR {
    const auto grid = images;
    const Index point_stride = to.point_stride;
    for (Index number = own.begin; number < own.end; ++number) {
      const auto tile = grid.tile(tiles.begin + number);
      const bool is_whole = tile.holds(0, 0) && tile.holds(kIn - 1, kIn - 1);
      float* out = to.at(0).row(number);
      for_each_vector(grid.channels, [&](Index i, auto lanes) VECTOR_LAMBDA {
        transform_square<kIn, kSide>(
            Transform(),
            [&](Index row, Index column) VECTOR_LAMBDA {
              const Index offset = tile.offset + grid.offset_of(row, column) + i;
              return is_whole || tile.holds(row, column) ? lanes.load(data + offset) : zeros();
            },
            // The rows of the points are padded to whole vectors.
            [&](Index row, Index column, Vector values) VECTOR_LAMBDA {
              AllLanes::store(values, out + (((row * kSide) + column) * point_stride) + i);
            });
      });
    }
  });
}

/// Writes tiles of outputs, and returns whether they are finite.
bool points_to_tiles(const Points& from, Share tiles, const TiledImages& images, const float* bias,
                     float* data) {
  std::atomic<bool> finite = true;
  in_parallel(tiles.size(), tiles.size() * kPoints * images.channels, [&](Share own) HWY_ATTR {
    const auto grid = images;
    const Index point_stride = from.point_stride;
    auto marks = zeros();
    for (Index number = own.begin; number < own.end; ++number) {
      const auto tile = grid.tile(tiles.begin + number);
      const float* in = from.at(0).row(number);
      for_each_vector(grid.channels, [&](Index i, auto lanes) VECTOR_LAMBDA {
        const auto start = bias != nullptr ? lanes.load(bias + i) : zeros();
        transform_square<kSide, kTile>(
            PointsToOutput(),
            [&](Index row, Index column) VECTOR_LAMBDA {
              return lanes.load(in + (((row * kSide) + column) * point_stride) + i);
            },
            [&](Index row, Index column, Vector values) VECTOR_LAMBDA {
              if (row < tile.rows.end && column < tile.columns.end) {
                marks = hn::Or(marks, hn::Sub(values, values));
                lanes.store(values + start, data + tile.offset + grid.offset_of(row, column) + i);
              }
            });
      });
    }
    if (sum_of(marks) != 0) {
      finite = false;
    }
  });
  return finite;
}

/// Takes filters to the points. Their taps begin `taps.column_stride` apart, and hold `columns`
/// contiguous values.
Points filters_to_points(Matrix taps, Index rows, Index columns) {
  Points points(rows, columns);
  in_parallel(rows, kPoints * rows * columns, [&](Share own) HWY_ATTR {
    for (Index filter = own.begin; filter < own.end; ++filter) {
      for_each_vector(columns, [&](Index i, auto lanes) VECTOR_LAMBDA {
        transform_square<3, kSide>(
            FilterToPoints(),
            [&](Index row, Index column) VECTOR_LAMBDA {
              return lanes.load(taps.from(filter, (row * 3) + column).data + i);
            },
            [&](Index row, Index column, Vector values) VECTOR_LAMBDA {
              AllLanes::store(values, points.at((row * kSide) + column).row(filter) + i);
            });
      });
    }
  });
  return points;
}

/// Adds up the threads' gradients at the points, and takes them back to the filters.
void points_to_filters(const std::vector<Points>& parts, const ConvShape& shape, float* filters) {
  const Index columns = shape.in_channels;
  in_parallel(shape.out_channels, kPoints * shape.out_channels * columns, [&](Share own) HWY_ATTR {
    for (Index filter = own.begin; filter < own.end; ++filter) {
      for_each_vector(columns, [&](Index i, auto lanes) VECTOR_LAMBDA {
        transform_square<kSide, 3>(
            PointsToFilter(),
            [&](Index row, Index column) VECTOR_LAMBDA {
              auto sum = zeros();
              for (const auto& part : parts) {
                sum += lanes.load(part.at((row * kSide) + column).row(filter) + i);
              }
              return sum;
            },
            [&](Index row, Index column, Vector values) VECTOR_LAMBDA {
              lanes.store(values, filters + (((filter * 9) + (row * 3) + column) * columns) + i);
            });
      });
    }
  });
}

/// Cuts the tiles into blocks. With small filters each thread takes its own blocks through all
/// steps, within its cache. With large ones all threads share each step of a larger block.
struct TileBlocks {
  explicit TileBlocks(const ConvShape& shape)
      : tiles(shape.images * outputs_of(shape).tile_rows * outputs_of(shape).tile_columns),
        cost(cost_of_product(kPoints, shape.in_channels, shape.out_channels)) {
    constexpr Index kSmallFilters = 96 * 96;
    constexpr Index kOwnFloats = 64 * 1024;
    constexpr Index kSharedFloats = 2048 * 1024;
    const bool is_own = shape.in_channels * shape.out_channels <= kSmallFilters;
    const Index floats = kPoints * (shape.in_channels + shape.out_channels);
    parts = is_own ? parts_for(tiles, tiles * cost) : 1;
    const Index most = round_up((is_own ? kOwnFloats : kSharedFloats) / floats + 1, 24);
    size = std::min(most, divide_up(tiles, parts));
  }

  void for_each_block(Share own, SharedWork work) const {
    for (Index first = own.begin; first < own.end; first += size) {
      work({.begin = first, .end = std::min(own.end, first + size)});
    }
  }

  template <typename MakeProduct>
  void multiply_points(Share block, MakeProduct product_at) const {
    in_parallel(kPoints, block.size() * cost, [&](Share own) {
      for (Index point = own.begin; point < own.end; ++point) {
        multiply(product_at(point));
      }
    });
  }

  Index tiles;
  Index cost;  ///< That of one tile.
  Index parts = 1;
  Index size = 1;
};

/// `filters` has a row for each input channel.
bool convolve(const ConvShape& shape, const Points& filters, const ConvForward& data) {
  const TileBlocks blocks(shape);
  std::atomic<bool> finite = true;
  in_parts(blocks.parts, blocks.tiles, [&](Share own) {
    const Points inputs(blocks.size, shape.in_channels);
    const Points outputs(blocks.size, shape.out_channels);
    blocks.for_each_block(own, [&](Share block) {
      tiles_to_points<kSide, InputToPoints>(inputs_of(shape), data.input, block, inputs);
      blocks.multiply_points(block, [&](Index point) {
        return Product{.rows = block.size(),
                       .columns = shape.out_channels,
                       .depth = shape.in_channels,
                       .left = inputs.at(point).read(),
                       .right = filters.at(point).read(),
                       .out = outputs.at(point)};
      });
      if (!points_to_tiles(outputs, block, outputs_of(shape), data.bias, data.output)) {
        finite = false;
      }
    });
  });
  return finite;
}

/// The gradient of the input is a convolution of the output's gradient with the mirrored filters.
bool input_gradient(const ConvShape& shape, const ConvBackward& data) {
  const auto reversed = [](const Axis& axis) {
    return Axis{.size = axis.outputs, .kernel = 3, .padding = 2 - axis.padding, .outputs = axis.size};
  };
  const Index channels = shape.in_channels;
  const Matrix mirrored{data.weight + (8 * channels), 9 * channels, -channels};
  return convolve({.images = shape.images,
                   .in_channels = shape.out_channels,
                   .out_channels = channels,
                   .rows = reversed(shape.rows),
                   .columns = reversed(shape.columns)},
                  filters_to_points(mirrored, shape.out_channels, channels),
                  {.input = data.grad_output, .output = data.grad_input});
}

bool weight_gradient(const ConvShape& shape, const ConvBackward& data) {
  const TileBlocks blocks(shape);
  std::vector<Points> sums;
  sums.reserve(blocks.parts);
  for (Index part = 0; part < blocks.parts; ++part) {
    sums.emplace_back(shape.out_channels, shape.in_channels);
  }
  in_parts(blocks.parts, blocks.tiles, [&](Share own) {
    const Points inputs(blocks.size, shape.in_channels);
    const Points grads(blocks.size, shape.out_channels);
    blocks.for_each_block(own, [&](Share block) {
      tiles_to_points<kSide, InputToPoints>(inputs_of(shape), data.input, block, inputs);
      tiles_to_points<kTile, OutputToPoints>(outputs_of(shape), data.grad_output, block, grads);
      blocks.multiply_points(block, [&](Index point) {
        const Rows sum = sums[own.part].at(point);
        return Product{.rows = shape.out_channels,
                       .columns = shape.in_channels,
                       .depth = block.size(),
                       .left = grads.at(point).read().transposed(),
                       .right = inputs.at(point).read(),
                       .out = sum,
                       .start = block.begin == own.begin ? Matrix{} : sum.read()};
      });
    });
  });
  points_to_filters(sums, shape, data.grad_weight);
  return is_finite(data.grad_weight, 9 * shape.in_channels * shape.out_channels);
}

}  // namespace

bool forward_in_tiles(const ConvShape& shape, const ConvForward& data) {
  const Index channels = shape.out_channels;
  const Scratch turned(9 * shape.in_channels * channels);
  transpose_each(data.weight, 1, channels, 9 * shape.in_channels, turned.data());
  const Matrix taps{turned.data(), channels, shape.in_channels * channels};
  return convolve(shape, filters_to_points(taps, shape.in_channels, channels), data);
}

bool backward_in_tiles(const ConvShape& shape, const ConvBackward& data) {
  return (data.grad_weight == nullptr || weight_gradient(shape, data)) &&
         (data.grad_input == nullptr || input_gradient(shape, data));
}

}  // namespace autotrainer::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace autotrainer::kernels {

HWY_EXPORT(forward_in_tiles);
HWY_EXPORT(backward_in_tiles);

const ConvAlgorithm kWinogradConv{
    .forward = [](auto&... call) { return HWY_DYNAMIC_DISPATCH(forward_in_tiles)(call...); },
    .backward = [](auto&... call) { return HWY_DYNAMIC_DISPATCH(backward_in_tiles)(call...); }};

bool suits_winograd(const ConvShape& shape) {
  const auto fits = [](const Axis& axis) {
    return axis.kernel == 3 && axis.stride == 1 && axis.dilation == 1 && axis.padding <= 2 &&
           axis.size >= 4 && axis.outputs >= 4;
  };
  // Taking a filter to the points costs as much as using it on some tens of tiles.
  constexpr Index kTilesForFilter = 48;
  const Index tiles =
      shape.images * divide_up(shape.rows.outputs, 4) * divide_up(shape.columns.outputs, 4);
  return fits(shape.rows) && fits(shape.columns) &&
         std::min(shape.in_channels, shape.out_channels) >= 8 &&
         36 * (tiles + kTilesForFilter) < 7 * shape.images * shape.out_pixels();
}

}  // namespace autotrainer::kernels
#endif
