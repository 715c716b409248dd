#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

namespace autotrainer {

/// One spatial dimension of a convolution.
struct Axis {
  std::int64_t size;
  std::int64_t kernel;
  std::int64_t stride;
  std::int64_t padding;
  std::int64_t dilation;

  /// 0 if the arguments make no convolution.
  std::int64_t outputs() const;
  /// The input position that a tap reads for an output; -1 for padding.
  std::int64_t source(std::int64_t output, std::int64_t tap) const;
};

/// A 2-D convolution's operands as matrices: a row for each output pixel of each image, and a
/// column for each channel of each tap that ever touches the image.
class Patches {
 public:
  /// The columns follow the weight's own layout, so that it can often be used without a copy.
  Patches(const Axis& height, const Axis& width, bool channels_innermost);

  at::Tensor unfold(const at::Tensor& input) const;
  /// The transpose of `unfold`: adds each row's values back to the pixels they stand for.
  at::Tensor fold(const at::Tensor& rows, at::IntArrayRef input_sizes) const;

  /// The weight with a row for each output channel.
  at::Tensor filters(const at::Tensor& weight) const;
  /// The inverse of `filters`; taps that were left out are zero.
  at::Tensor as_weight(const at::Tensor& filters, at::IntArrayRef sizes,
                       at::MemoryFormat format) const;

  /// A product's rows as an (N, C, H, W) view.
  at::Tensor as_output(const at::Tensor& rows) const;

 private:
  struct Taps {
    std::int64_t first;
    std::int64_t count;
  };

  static Taps live_taps(const Axis& axis);
  at::Tensor live_part(const at::Tensor& weight) const;
  std::int64_t taps() const { return rows_.count * columns_.count; }

  /// Calls `visit(row offset, step between channels, pixel offset)` for each tap on the image.
  template <typename Visit>
  void for_each_tap(std::int64_t images, std::int64_t channels, Visit visit) const;

  Axis height_;
  Axis width_;
  Taps rows_;
  Taps columns_;
  bool channels_innermost_;
  std::vector<std::int64_t> sources_;  ///< By output pixel, then tap: the input pixel, or -1.
};

}  // namespace autotrainer
