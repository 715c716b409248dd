#pragma once

// Declares image resizing that gives the same pixels as Pillow.

#include <cstdint>
#include <span>
#include <vector>

#include "image/picture.h"

namespace autotrainer::image {

/// The filter weights with which a range of positions along a resized axis is blended from the
/// input.
class Taps {
 public:
  Taps(int input_length, int output_length, Span wanted, Filter filter);

  Span output() const { return output_; }
  /// Returns the input positions that the wanted output positions read.
  Span input() const { return input_; }
  /// Returns by how many positions the whole axis gets shorter.
  int shrinkage() const { return shrinkage_; }

  int first(int position) const { return reads_[position - output_.begin].begin; }
  std::span<const std::int32_t> weights(int position) const {
    const std::size_t index = position - output_.begin;
    return std::span(weights_).subspan(index * pitch_, reads_[index].length());
  }

 private:
  void pick_nearest(double scale, int input_length);
  void weigh(double scale, int input_length, Filter filter);

  Span output_;
  Span input_;
  int shrinkage_;
  std::size_t pitch_ = 1;
  std::vector<Span> reads_;
  std::vector<std::int32_t> weights_;
};

/// Resizes one axis after the other, rounding to bytes after each. The order is that of Pillow 13,
/// unless it is fixed.
Picture resample(const Picture& input, const Taps& rows, const Taps& columns,
                 bool always_across_first, Scratch& scratch);

}  // namespace autotrainer::image
