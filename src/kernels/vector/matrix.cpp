// Copies, transposes and sums matrices.

#include "kernels/vector/matrix.h"

#include <atomic>
#include <cmath>
#include <vector>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/vector/matrix.cpp"
#include <hwy/foreach_target.h>

#include "kernels/vector/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace autotrainer::kernels::HWY_NAMESPACE {
namespace {

/// Transposes a square of vectors. Each round moves one bit of the column's index to the row's.
template <Index kRounds = kLanes / 2>
HWY_INLINE Vectors<kLanes> turned(const Vectors<kLanes>& rows) {
#if HWY_TARGET != HWY_SCALAR
  if constexpr (kRounds > 0) {
    Vectors<kLanes> next;
    unrolled<kLanes / 2>([&](auto i) VECTOR_LAMBDA {
      next[i] = hn::ConcatEven(kFloats, rows[(2 * i) + 1], rows[2 * i]);
      next[i + (kLanes / 2)] = hn::ConcatOdd(kFloats, rows[(2 * i) + 1], rows[2 * i]);
    });
    return turned<kRounds / 2>(next);
  }
#endif
  return rows;
}

/// Transposes `written.count()` rows of `read.count()` values.
template <typename Read, typename Written>
HWY_INLINE void turn_square(const float* from, Index stride, Read read, Written written, Rows to) {
  Vectors<kLanes> square;
  unrolled<kLanes>([&](auto i) VECTOR_LAMBDA {
    square[i] = i < written.count() ? read.load(from + (i * stride)) : zeros();
  });
  square = turned(square);
  unrolled<kLanes>([&](auto i) VECTOR_LAMBDA {
    if (i < read.count()) {
      written.store(square[i], to.row(i));
    }
  });
}

void copy_transposed(Matrix from, Index rows, Index columns, Rows to) {
  constexpr Index kBand = 64;  // The lines that a band reads and writes stay in the first cache.
  for (Index first = 0; first < columns; first += kBand) {
    for_each_vector(rows, [&](Index row, auto read) VECTOR_LAMBDA {
      for_each_vector(std::min(kBand, columns - first), [&](Index i, auto written) VECTOR_LAMBDA {
        turn_square(from.from(row, first + i).data, from.column_stride, read, written,
                    to.from(row, first + i));
      });
    });
  }
}

}  // namespace

void copy_any(Matrix from, Index rows, Index columns, Rows to) {
  if (from.row_stride == 1 && from.column_stride != 1) {
    copy_transposed(from, rows, columns, to);
    return;
  }
  for (Index row = 0; row < rows; ++row) {
    const float* in = from.from(row, 0).data;
    float* out = to.row(row);
    if (from.column_stride == 1) {
      for_each_vector(columns, [&](Index i, auto lanes)
                                   VECTOR_LAMBDA { lanes.store(lanes.load(in + i), out + i); });
    } else {
      for (Index i = 0; i < columns; ++i) {
        out[i] = in[i * from.column_stride];
      }
    }
  }
}

void add_rows(const float* from, Index rows, Index columns, float* sums) {
  constexpr Index kBand = 32;  // Summing in two stages also rounds less.
  for (Index first = 0; first < rows; first += kBand) {
    const Index last = std::min(rows, first + kBand);
    for_each_vector(columns, [&](Index i, auto lanes) VECTOR_LAMBDA {
      auto sum = zeros();
      for (Index row = first; row < last; ++row) {
        sum += lanes.load(from + (row * columns) + i);
      }
      lanes.store(sum + lanes.load(sums + i), sums + i);
    });
  }
}

/// Returns the squares of the two norms.
Distance squared_distance(const float* first, const float* second, Index count) {
  constexpr Index kPiece = 512;  // Short sums round less, and the processor overlaps them.
  Distance squares;
  for (Index at = 0; at < count; at += kPiece) {
    auto sums = copies_of<2>(zeros());
    for_each_vector(std::min(kPiece, count - at), [&](Index i, auto lanes) VECTOR_LAMBDA {
      const auto each = lanes.load(first + at + i);
      const auto gap = each - lanes.load(second + at + i);
      sums = {hn::MulAdd(each, each, sums[0]), hn::MulAdd(gap, gap, sums[1])};
    });
    squares = {.norm = squares.norm + sum_of(sums[0]), .error = squares.error + sum_of(sums[1])};
  }
  return squares;
}

bool has_only_finite(const float* values, Index count) {
  auto marks = zeros();  // Only NaN and infinity leave any bit when subtracted from themselves.
  for_each_vector(count, [&](Index i, auto lanes) VECTOR_LAMBDA {
    const auto each = lanes.load(values + i);
    marks = hn::Or(marks, hn::Sub(each, each));
  });
  return sum_of(marks) == 0;
}

}  // namespace autotrainer::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace autotrainer::kernels {

HWY_EXPORT(copy_any);
HWY_EXPORT(add_rows);
HWY_EXPORT(squared_distance);
HWY_EXPORT(has_only_finite);

void copy_matrix(Matrix from, Index rows, Index columns, Rows to) {
  HWY_DYNAMIC_DISPATCH(copy_any)(from, rows, columns, to);
}

void transpose_each(const float* from, Index matrices, Index rows, Index columns, float* to) {
  constexpr Index kBand = 1024;  // Threads can then share a single large matrix.
  const Index bands = divide_up(std::max(rows, columns), kBand);
  in_parallel(matrices * bands, matrices * rows * columns, [&](Share own) {
    for (Index i = own.begin; i < own.end; ++i) {
      const Index offset = i / bands * rows * columns;
      const Index row = rows > columns ? i % bands * kBand : 0;
      const Index column = rows > columns ? 0 : i % bands * kBand;
      copy_matrix(Matrix{from + offset, 1, columns}.from(column, row),
                  rows > columns ? columns : std::min(kBand, columns - column),
                  rows > columns ? std::min(kBand, rows - row) : rows,
                  Rows{to + offset, rows}.from(column, row));
    }
  });
}

void add_to(float* sums, const float* values, Index count) {
  HWY_DYNAMIC_DISPATCH(add_rows)(values, 1, count, sums);
}

void sum_rows(const float* from, Index rows, Index columns, float* sums) {
  const Index parts = parts_for(rows, rows * columns);
  const PartialSums partial(parts, columns, sums);
  in_parts(parts, rows, [&](Share own) {
    const auto add = HWY_DYNAMIC_DISPATCH(add_rows);
    add(from + (own.begin * columns), own.size(), columns, partial.begin(own.part));
  });
  partial.finish();
}

Distance distance_between(const float* first, const float* second, Index count) {
  std::vector<Distance> parts(parts_for(count, count));
  in_parts(std::ssize(parts), count, [&](Share own) {
    const auto measure = HWY_DYNAMIC_DISPATCH(squared_distance);
    parts[own.part] = measure(first + own.begin, second + own.begin, own.size());
  });
  Distance squares;
  for (const auto& part : parts) {
    squares = {.norm = squares.norm + part.norm, .error = squares.error + part.error};
  }
  return {.norm = std::sqrt(squares.norm), .error = std::sqrt(squares.error)};
}

bool is_finite(const float* values, Index count) {
  std::atomic<bool> finite = true;
  in_parallel(count, count, [&](Share own) {
    if (!HWY_DYNAMIC_DISPATCH(has_only_finite)(values + own.begin, own.size())) {
      finite = false;
    }
  });
  return finite;
}

}  // namespace autotrainer::kernels
#endif
