#pragma once

// Pooling and upsampling of fp32 images in both layouts. Each output pixel is made from a window of
// input pixels, which is a list of rows crossed with a list of columns.

#include <cstdint>
#include <vector>

#include "kernels/vector/parallel.h"

namespace autotrainer::kernels {

/// The windows along the rows or the columns of an image.
struct Windows {
  struct Term {
    Index source = 0;
    float weight = 1;
  };

  Index sources = 0;
  std::vector<std::vector<Term>> of_targets;
  /// An average has one for each target. It divides once, so that the average of ones is 1.
  std::vector<float> divisors = {};

  Index targets() const { return std::ssize(of_targets); }
  float divisor_of(Index target) const { return divisors.empty() ? 1 : divisors[target]; }
  /// Returns the windows of the backward pass.
  Windows transposed() const;
};

struct WindowedImages {
  Index images = 0;
  Index channels = 0;
  bool are_channels_innermost = false;
  Windows rows;
  Windows columns;
};

/// Computes the weighted sum of each window.
void sum_windows(const WindowedImages& shape, const float* input, float* output);

/// An index must be exact in a float, which is how it travels beside its value.
inline constexpr Index kMostPixelsOfMaximum = 1 << 24;

/// Finds the maximum of each window, none of which is empty, and its index in the image. That is
/// the last NaN if there is one, and else the first of the largest values.
void maximize_windows(const WindowedImages& shape, const float* input, float* output,
                      std::int64_t* indices);

}  // namespace autotrainer::kernels
