#pragma once

// Layer norm and RMS norm, which scale each row of a contiguous fp32 matrix by itself.

#include "kernels/vector/parallel.h"

namespace autotrainer::kernels {

struct RowNorm {
  Index rows = 0;
  Index columns = 0;
  const float* input = nullptr;
  const float* weight = nullptr;  ///< It may be null.
};

struct RowNormForward {
  const float* bias = nullptr;  ///< It may be null.
  float epsilon = 0;
  float* output = nullptr;
  float* means = nullptr;   ///< It is null for RMS norm, which does not centre its rows.
  float* scales = nullptr;  ///< The inverse of each row's spread.
};

/// Each gradient is null if it is not wanted.
struct RowNormBackward {
  const float* grad_output = nullptr;
  const float* means = nullptr;
  const float* scales = nullptr;
  float* grad_input = nullptr;
  float* grad_weight = nullptr;
  float* grad_bias = nullptr;
};

void normalize_rows(const RowNorm& norm, const RowNormForward& pass);
void normalize_rows_backward(const RowNorm& norm, const RowNormBackward& pass);

}  // namespace autotrainer::kernels
