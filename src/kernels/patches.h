#pragma once

// Declares the reshaping (im2col) that lets a 2-D convolution run as a matrix product.

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <vector>

namespace autotrainer {

/// Returns false for NaN and infinity, and also if the sum overflows.
bool has_finite_sum(const at::Tensor& tensor);

/// One spatial dimension of a convolution.
struct Axis {
  std::int64_t size;
  std::int64_t kernel;
  std::int64_t stride;
  std::int64_t padding;
  std::int64_t dilation;

  /// Returns the output's length, or 0 if the arguments describe no valid convolution.
  std::int64_t outputs() const;
  /// Returns the input position that a filter tap reads for an output, or -1 for padding.
  std::int64_t source(std::int64_t output, std::int64_t tap) const;
};

/// Lays out a 2-D convolution's operands as matrices. There is a row for each output pixel of each
/// image, and a column for each channel of each filter tap that ever touches the image.
class Patches {
 public:
  /// The columns have the channels or the taps innermost. The first is faster to unfold, and the
  /// second needs no copy of contiguous weights. If taps are left out they need one anyway.
  Patches(const Axis& height, const Axis& width, bool channels_innermost);

  std::array<std::int64_t, 4> output_sizes(std::int64_t images, std::int64_t channels) const {
    return {images, channels, height_.outputs(), width_.outputs()};
  }
  /// Returns the size of the matrix that `unfold` makes of one image.
  std::int64_t floats_for_image(std::int64_t channels) const {
    return channels * std::ssize(sources_);
  }

  at::Tensor unfold(const at::Tensor& input) const;
  /// Adds each row's values back to the pixels that they stand for. This is the transpose of
  /// `unfold`.
  at::Tensor fold(const at::Tensor& rows, at::IntArrayRef input_sizes) const;

  /// Returns the weights as a matrix with a row for each output channel. With `checks`, it is
  /// undefined if taps are left out and a weight is NaN or infinite.
  at::Tensor filters(const at::Tensor& weight, bool checks) const;
  /// Inverts `filters`. Taps that were left out are zero.
  at::Tensor as_weight(const at::Tensor& filters, at::IntArrayRef sizes,
                       at::MemoryFormat format) const;

  /// Returns the rows of a matrix product as an (N, C, H, W) view.
  at::Tensor as_output(const at::Tensor& rows) const;

 private:
  struct Taps {
    std::int64_t first;
    std::int64_t count;
  };

  static Taps live_taps(const Axis& axis);
  at::Tensor live_part(const at::Tensor& weight) const;
  std::int64_t taps() const { return rows_.count * columns_.count; }
  bool leaves_out_taps() const { return taps() < height_.kernel * width_.kernel; }

  /// Calls `visit(row offset, step between channels, pixel offset)` for each tap on the image.
  /// Each image is visited by one thread.
  template <typename Visit>
  void for_each_tap(std::int64_t images, std::int64_t channels, Visit visit) const;

  Axis height_;
  Axis width_;
  Taps rows_;
  Taps columns_;
  bool channels_innermost_;
  /// The input pixel for each output pixel and tap, in that order; -1 for padding.
  std::vector<std::int64_t> sources_;
};

}  // namespace autotrainer
