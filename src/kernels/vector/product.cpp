// Multiplies matrices in tiles whose sums stay in registers.
//
// A tile broadcasts single values of the left matrix, so that one may have any strides. It loads
// vectors from a panel of the right matrix, which is first copied if it lies badly for the caches.

#include "kernels/vector/product.h"

#include <limits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/vector/product.cpp"
#include <hwy/foreach_target.h>

#include "kernels/vector/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace autotrainer::kernels::HWY_NAMESPACE {
namespace {

// AVX-512 and NEON have 32 registers, and the others 16.
constexpr Index kPanelVectors = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64 ? 4 : 2;
constexpr Index kPanelWidth = kPanelVectors * kLanes;
constexpr Index kTileRows = 6;
constexpr Index kNarrowTileRows = 8;  // A single column of vectors needs more sums under way.
// A block of the right matrix fills half of a second-level cache of 512 KiB.
constexpr Index kBlockDepth = 256;
constexpr Index kBlockFloats = Index{64} * 1024;
constexpr Index kBandRows = 48;

/// Computes a product with these rows and vectors. `Last` is the lanes of the last vector.
template <Index kRows, Index kWidth, typename Last>
HWY_INLINE void multiply_tile(const Product& tile, Last last) {
  const auto lanes_of = [&](auto column) VECTOR_LAMBDA {
    if constexpr (column + 1 == kWidth) {
      return last;
    } else {
      return AllLanes();
    }
  };
  auto sums = copies_of<kRows * kWidth>(zeros());
  const float* left = tile.left.data;
  const float* right = tile.right.data;
  const Index left_stride = tile.left.row_stride;
  const Rows out = tile.out;
  const Matrix start = tile.start;
  unrolled<kRows * kWidth>([&](auto i) VECTOR_LAMBDA {
    __builtin_prefetch(out.row(i / kWidth) + (i % kWidth * kLanes), 1);
  });
  for (Index remaining = tile.depth; remaining > 0; --remaining) {
    Vectors<kWidth> factors;
    unrolled<kWidth>([&](auto j)
                         VECTOR_LAMBDA { factors[j] = lanes_of(j).load(right + (j * kLanes)); });
    unrolled<kRows>([&](auto i) VECTOR_LAMBDA {
      const auto value = all(left[i * left_stride]);
      unrolled<kWidth>([&](auto j) VECTOR_LAMBDA {
        sums[(i * kWidth) + j] = hn::MulAdd(value, factors[j], sums[(i * kWidth) + j]);
      });
    });
    left += tile.left.column_stride;
    right += tile.right.row_stride;
  }
  unrolled<kRows>([&](auto i) VECTOR_LAMBDA {
    unrolled<kWidth>([&](auto j) VECTOR_LAMBDA {
      auto sum = sums[(i * kWidth) + j];
      if (start.data != nullptr) {
        sum += lanes_of(j).load(start.data + (i * start.row_stride) + (j * kLanes));
      }
      lanes_of(j).store(sum, out.row(i) + (j * kLanes));
    });
  });
}

template <Index kRows, Index kWidth>
HWY_NOINLINE void multiply_tile(const Product& tile) {
  if (tile.columns == kWidth * kLanes) {
    multiply_tile<kRows, kWidth>(tile, AllLanes());
  } else {
    multiply_tile<kRows, kWidth>(tile, FirstLanes(tile.columns - ((kWidth - 1) * kLanes)));
  }
}

template <Index kRows, Index kWidth = kPanelVectors>
HWY_INLINE void multiply_tile_of_any_width(const Product& tile) {
  if constexpr (kWidth > 1) {
    if (tile.columns <= (kWidth - 1) * kLanes) {
      multiply_tile_of_any_width<kRows, kWidth - 1>(tile);
      return;
    }
  }
  multiply_tile<kRows, kWidth>(tile);
}

/// Multiplies some rows by all panels of a block. The panels begin `panel_stride` floats apart.
template <Index kRows, Index kWidth = kPanelVectors>
HWY_INLINE void multiply_rows(const Product& block, Index panel_stride, Index row) {
  Product tile = block;
  tile.left = block.left.from(row, 0);
  for (Index column = 0; column < block.columns; column += kPanelWidth) {
    tile.columns = std::min(kPanelWidth, block.columns - column);
    tile.out = block.out.from(row, column);
    tile.start = block.start.data != nullptr ? block.start.from(row, column) : Matrix{};
    multiply_tile_of_any_width<kRows, kWidth>(tile);
    tile.right.data += panel_stride;
  }
}

void multiply_block(const Product& block, Index panel_stride) {
  Index row = 0;
  for (; block.columns <= kLanes && row + kNarrowTileRows <= block.rows; row += kNarrowTileRows) {
    multiply_rows<kNarrowTileRows, 1>(block, panel_stride, row);
  }
  // Two tiles of four rows are faster than one of six and one of two.
  for (; row + kTileRows <= block.rows && block.rows - row != 8; row += kTileRows) {
    multiply_rows<kTileRows>(block, panel_stride, row);
  }
  for (; row + 4 <= block.rows; row += 4) {
    multiply_rows<4>(block, panel_stride, row);
  }
  for (; row < block.rows; ++row) {
    multiply_rows<1>(block, panel_stride, row);
  }
}

Product part_of(const Product& whole, Share rows, Share columns, Share depth) {
  const Rows out = whole.out.from(rows.begin, columns.begin);
  const bool has_start = whole.start.data != nullptr;
  return {.rows = rows.size(),
          .columns = columns.size(),
          .depth = depth.size(),
          .left = whole.left.from(rows.begin, depth.begin),
          .right = whole.right.from(depth.begin, columns.begin),
          .out = out,
          .start = depth.begin > 0 ? out.read()
                   : has_start     ? whole.start.from(rows.begin, columns.begin)
                                   : Matrix{}};
}

Share span(Index begin, Index size, Index limit) {
  return {.begin = begin, .end = std::min(limit, begin + size)};
}

/// Returns whether going down a matrix with this stride would miss the first cache at each row.
bool is_far_apart(Index stride) { return stride % 128 == 0 || stride > 1024; }

/// Memory for the copies of one block, which each thread keeps.
struct Copies {
  alignas(64) std::array<float, kBlockFloats + (kBlockDepth * kPanelWidth)> panels;
  alignas(64) std::array<float, kBlockDepth * kBandRows> band;
};

Copies& copies_of_thread() {
  thread_local const auto copies = std::make_unique_for_overwrite<Copies>();
  return *copies;
}

void copy_and_multiply(Product block) {
  Index panel_stride = kPanelWidth;
  const Index stride = block.right.row_stride;
  const bool is_reused = block.rows > (is_far_apart(stride) ? kTileRows : 8 * kTileRows);
  if (block.right.column_stride != 1 || (is_reused && stride > kPanelWidth)) {
    float* panels = copies_of_thread().panels.data();
    const Index width = std::min(kPanelWidth, round_up(block.columns, kLanes));
    panel_stride = block.depth * width;
    for (Index column = 0; column < block.columns; column += width) {
      copy_matrix(block.right.from(0, column), block.depth, std::min(width, block.columns - column),
                  {panels + (column * block.depth), width});
    }
    block.right = {panels, width};
  }
  if (block.left.row_stride != 1 || !is_far_apart(block.left.column_stride)) {
    multiply_block(block, panel_stride);
    return;
  }
  const Rows copy{copies_of_thread().band.data(), kBandRows};
  for (Index row = 0; row < block.rows; row += kBandRows) {
    auto band = part_of(block, span(row, kBandRows, block.rows), {.end = block.columns},
                        {.end = block.depth});
    copy_matrix(band.left.transposed(), band.depth, band.rows, copy);
    band.left = copy.read().transposed();
    multiply_block(band, panel_stride);
  }
}

void multiply_on_this_thread(const Product& whole) {
  const Index depth = divide_up(whole.depth, divide_up(whole.depth, kBlockDepth));
  const Index blocks = divide_up(whole.columns, kBlockFloats / depth);
  const Index width = round_up(divide_up(whole.columns, blocks), kPanelWidth);
  for (Index column = 0; column < whole.columns; column += width) {
    for (Index k = 0; k < whole.depth; k += depth) {
      copy_and_multiply(part_of(whole, {.end = whole.rows}, span(column, width, whole.columns),
                                span(k, depth, whole.depth)));
    }
  }
}

/// The numbers of parts into which the threads cut a product.
struct Grid {
  Index rows = 1;
  Index columns = 1;
  Index depth = 1;
};

/// Returns the grid whose largest part needs the least arithmetic and copying.
Grid grid_for(const Product& whole, Index parts) {
  Grid best;
  Index least = std::numeric_limits<Index>::max();
  const auto consider = [&](Grid grid) {
    const Index rows = divide_up(whole.rows, grid.rows);
    const Index columns = round_up(divide_up(whole.columns, grid.columns), kLanes);
    const Index depth = divide_up(whole.depth, grid.depth);
    const Index sums = grid.depth > 1 ? 64 * rows * columns : 0;
    const Index cost = (rows * columns * depth) + (16 * depth * (rows + columns)) + sums;
    best = cost < least ? grid : best;
    least = std::min(least, cost);
  };
  for (Index rows = parts; rows >= 1; --rows) {
    consider({.rows = rows, .columns = parts / rows});
  }
  if (whole.depth >= parts * kBlockDepth) {
    consider({.depth = parts});
  }
  return best;
}

/// Gives each thread a part of the depth. The first adds to the start, and the others to zeros.
void multiply_in_layers(const Product& whole, Index parts) {
  const Index size = whole.rows * whole.columns;
  const Scratch layers((parts - 1) * size);
  in_parts(parts, whole.depth, [&](Share own) {
    auto part = part_of(whole, {.end = whole.rows}, {.end = whole.columns}, own);
    if (own.part > 0) {
      part.out = {layers.data() + ((own.part - 1) * size), whole.columns};
      part.start = {};
    }
    multiply_on_this_thread(part);
  });
  in_parallel(whole.rows, parts * size, [&](Share own) HWY_ATTR {
    for (Index row = own.begin; row < own.end; ++row) {
      for_each_vector(whole.columns, [&](Index i, auto lanes) VECTOR_LAMBDA {
        auto sum = lanes.load(whole.out.row(row) + i);
        for (Index layer = 0; layer + 1 < parts; ++layer) {
          sum += lanes.load(layers.data() + (layer * size) + (row * whole.columns) + i);
        }
        lanes.store(sum, whole.out.row(row) + i);
      });
    }
  });
}

}  // namespace

Index panel_width() { return kPanelWidth; }

void multiply_any(const Product& whole) {
  const Index parts = parts_for(whole.rows * whole.columns,
                                cost_of_product(whole.rows, whole.columns, whole.depth));
  if (parts == 1) {
    multiply_on_this_thread(whole);
    return;
  }
  const Grid grid = grid_for(whole, parts);
  if (grid.depth > 1) {
    multiply_in_layers(whole, parts);
    return;
  }
  const Index rows = divide_up(whole.rows, grid.rows);
  const Index columns = round_up(divide_up(whole.columns, grid.columns), kLanes);
  in_parts(grid.rows * grid.columns, 0, [&](Share own) {
    const auto own_rows = span(own.part / grid.columns * rows, rows, whole.rows);
    const auto own_columns = span(own.part % grid.columns * columns, columns, whole.columns);
    if (own_rows.size() > 0 && own_columns.size() > 0) {
      multiply_on_this_thread(part_of(whole, own_rows, own_columns, {.end = whole.depth}));
    }
  });
}

}  // namespace autotrainer::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace autotrainer::kernels {

HWY_EXPORT(multiply_any);
HWY_EXPORT(panel_width);

void multiply(const Product& product) { HWY_DYNAMIC_DISPATCH(multiply_any)(product); }

Panels::Panels(Matrix right, Index depth, Index columns)
    : depth_(depth),
      columns_(columns),
      width_(HWY_DYNAMIC_DISPATCH(panel_width)()),
      memory_(depth * round_up(columns, width_)) {
  in_parallel(divide_up(columns, width_), depth * columns, [&](Share own) {
    for (Index column = own.begin * width_; column < own.end * width_; column += width_) {
      copy_matrix(right.from(0, column), depth, std::min(width_, columns - column),
                  {memory_.data() + (column * depth), width_});
    }
  });
}

void Panels::multiply(Index rows, Matrix left, Rows out, Matrix start) const {
  in_parallel(divide_up(columns_, width_), cost_of_product(rows, columns_, depth_), [&](Share own) {
    for (Index column = own.begin * width_; column < own.end * width_; column += width_) {
      kernels::multiply({.rows = rows,
                         .columns = std::min(width_, columns_ - column),
                         .depth = depth_,
                         .left = left,
                         .right = {memory_.data() + (column * depth_), width_},
                         .out = out.from(0, column),
                         .start = start.data != nullptr ? start.from(0, column) : start});
    }
  });
}

}  // namespace autotrainer::kernels
#endif
