#pragma once

// The algorithms for fp32 convolutions. Images are (image, row, column, channel) arrays, and
// weights are (output channel, row, column, input channel) arrays.

#include <algorithm>

#include "kernels/vector/parallel.h"

namespace autotrainer::kernels {

/// How a window moves along the rows or the columns of an image.
struct Axis {
  Index size = 1;
  Index kernel = 1;
  Index stride = 1;
  Index padding = 0;
  Index dilation = 1;
  Index outputs = 1;

  /// Returns the position that a tap reads for an output. It may lie in the padding.
  Index source(Index output, Index tap) const {
    return (output * stride) - padding + (tap * dilation);
  }
  bool holds(Index position) const { return position >= 0 && position < size; }
  /// Returns the outputs for which a tap reads the image.
  Share outputs_of(Index tap) const { return inside(source(0, tap), stride, outputs); }
  /// Returns the taps that read the image for an output.
  Share taps_of(Index output) const { return inside(source(output, 0), dilation, kernel); }

 private:
  Share inside(Index first, Index step, Index count) const {
    const Index begin = first >= 0 ? 0 : std::min(count, divide_up(-first, step));
    const bool all_fit = first + ((count - 1) * step) < size;
    const Index end = all_fit ? count : divide_up(std::max<Index>(0, size - first), step);
    return {.begin = begin, .end = std::max(begin, end)};
  }
};

struct ConvShape {
  Index images = 0;
  Index in_channels = 0;
  Index out_channels = 0;
  Axis rows;
  Axis columns;
  // An algorithm that `takes_planes` also has (output channel, input channel, row, column) weights.
  bool weight_in_planes = false;
  bool grad_weight_in_planes = false;

  Index taps() const { return rows.kernel * columns.kernel; }
  Index in_pixels() const { return rows.size * columns.size; }
  Index out_pixels() const { return rows.outputs * columns.outputs; }
  /// Returns whether threads that each take whole images would have about the same work.
  bool divides_among(Index threads) const { return images % threads == 0 || images >= 4 * threads; }
};

struct ConvForward {
  const float* input = nullptr;
  const float* weight = nullptr;
  const float* bias = nullptr;  ///< It may be null.
  float* output = nullptr;
};

struct ConvBackward {
  const float* grad_output = nullptr;
  const float* input = nullptr;
  const float* weight = nullptr;
  float* grad_input = nullptr;   ///< It is null if it is not wanted.
  float* grad_weight = nullptr;  ///< Likewise.
};

/// The two passes of one algorithm. Each returns false if NaN or infinity may have spread in
/// another way than in torch's kernels, which themselves differ on whether padding spreads them.
struct ConvAlgorithm {
  bool (*forward)(const ConvShape&, const ConvForward&);
  bool (*backward)(const ConvShape&, const ConvBackward&);
  bool takes_planes = false;
};

/// Copies the patch under each window into a row of a matrix, in blocks that fit the cache.
extern const ConvAlgorithm kPatchConv;
/// Computes a product for each tap, without the pixels for which it sees only padding.
extern const ConvAlgorithm kTapConv;
/// Computes 4x4 outputs of a 3x3 window with 36 multiplications instead of 144, and of a 4x4
/// window with a stride of 2 with 100 instead of 256.
extern const ConvAlgorithm kWinogradConv;
/// Filters each channel by itself. Its weights are a (row, column, channel) array.
extern const ConvAlgorithm kDepthwiseConv;

/// Returns whether kWinogradConv can compute this convolution, and saves enough by doing so.
bool suits_winograd(const ConvShape& shape);
/// Returns whether kTapConv skips enough to repay its extra passes over the outputs.
bool suits_taps(const ConvShape& shape);

}  // namespace autotrainer::kernels
