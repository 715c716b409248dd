#pragma once

// Views of fp32 matrices, and passes over them.

#include "kernels/vector/parallel.h"

namespace autotrainer::kernels {

/// A matrix that is read, with any strides.
struct Matrix {
  Matrix() = default;
  Matrix(const float* data, Index row_stride, Index column_stride = 1)
      : data(data), row_stride(row_stride), column_stride(column_stride) {}

  const float* data = nullptr;
  Index row_stride = 0;
  Index column_stride = 1;

  Matrix from(Index row, Index column) const {
    return {data + (row * row_stride) + (column * column_stride), row_stride, column_stride};
  }
  Matrix transposed() const { return {data, column_stride, row_stride}; }
};

/// A matrix that is written, each of whose rows is contiguous.
struct Rows {
  Rows() = default;
  Rows(float* data, Index stride) : data(data), stride(stride) {}

  float* data = nullptr;
  Index stride = 0;

  float* row(Index index) const { return data + (index * stride); }
  Rows from(Index row, Index column) const { return {data + (row * stride) + column, stride}; }
  Matrix read() const { return {data, stride, 1}; }
};

/// Copies a matrix on this thread. A transposed one is turned in registers.
void copy_matrix(Matrix from, Index rows, Index columns, Rows to);

/// Transposes each of some contiguous matrices, as between the two layouts of images.
void transpose_each(const float* from, Index matrices, Index rows, Index columns, float* to);

/// Adds one array to another, on this thread.
void add_to(float* sums, const float* values, Index count);

/// Adds up the rows of a contiguous matrix.
void sum_rows(const float* from, Index rows, Index columns, float* sums);

struct Distance {
  double norm = 0;   ///< That of the first array.
  double error = 0;  ///< That of the difference.
};

Distance distance_between(const float* first, const float* second, Index count);

/// Returns whether an array has neither NaN nor infinity.
bool is_finite(const float* values, Index count);

}  // namespace autotrainer::kernels
