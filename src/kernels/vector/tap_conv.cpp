// Computes a convolution on a tiny feature map tap by tap. There most taps see only padding for
// most outputs, and the weights are far larger than the images.

#include "kernels/vector/conv.h"
#include "kernels/vector/product.h"

namespace autotrainer::kernels {
namespace {

/// The pairs of an input pixel and an output pixel that one tap joins, in all images.
class TapPixels {
 public:
  enum class Side : std::uint8_t { input, output };

  TapPixels(const ConvShape& shape, Index tap)
      : shape_(shape),
        row_tap_(tap / shape.columns.kernel),
        column_tap_(tap % shape.columns.kernel),
        rows_(shape.rows.outputs_of(row_tap_)),
        columns_(shape.columns.outputs_of(column_tap_)) {}

  Index count() const { return shape_.images * rows_.size() * columns_.size(); }

  /// Copies one side's pixels into the rows of a matrix.
  Matrix gather(Side side, const float* images, const Scratch& matrix) const {
    const Index channels = channels_of(side);
    for_each_pair(side, [&](Index pair, Index pixel) {
      std::copy_n(images + (pixel * channels), channels, matrix.data() + (pair * channels));
    });
    return {matrix.data(), channels};
  }

  /// Adds the rows of a matrix to one side's pixels.
  void scatter(Side side, const Scratch& matrix, float* images) const {
    const Index channels = channels_of(side);
    for_each_pair(side, [&](Index pair, Index pixel) {
      const float* from = matrix.data() + (pair * channels);
      float* to = images + (pixel * channels);
      for (Index i = 0; i < channels; ++i) {
        to[i] += from[i];
      }
    });
  }

 private:
  Index channels_of(Side side) const {
    return side == Side::input ? shape_.in_channels : shape_.out_channels;
  }

  Index pixel_of(Side side, Index image, Index row, Index column) const {
    const auto& [images, in_channels, out_channels, rows, columns] = shape_;
    return side == Side::output
               ? (((image * rows.outputs) + row) * columns.outputs) + column
               : (((image * rows.size) + rows.source(row, row_tap_)) * columns.size) +
                     columns.source(column, column_tap_);
  }

  template <typename Visit>
  void for_each_pair(Side side, Visit visit) const {
    in_parallel(shape_.images, count() * channels_of(side), [&](Share own) {
      Index pair = own.begin * rows_.size() * columns_.size();
      for (Index image = own.begin; image < own.end; ++image) {
        for (Index row = rows_.begin; row < rows_.end; ++row) {
          for (Index column = columns_.begin; column < columns_.end; ++column) {
            visit(pair++, pixel_of(side, image, row, column));
          }
        }
      }
    });
  }

  ConvShape shape_;
  Index row_tap_;
  Index column_tap_;
  Share rows_;
  Share columns_;
};

using Side = TapPixels::Side;

bool forward_by_taps(const ConvShape& shape, const ConvForward& data) {
  const Index pixels = shape.images * shape.out_pixels();
  const Index depth = shape.taps() * shape.in_channels;
  const Scratch inputs(pixels * shape.in_channels);
  const Scratch outputs(pixels * shape.out_channels);
  const float zero = 0;
  copy_matrix(data.bias != nullptr ? Matrix{data.bias, 0} : Matrix{&zero, 0, 0}, pixels,
              shape.out_channels, {data.output, shape.out_channels});
  for (Index tap = 0; tap < shape.taps(); ++tap) {
    if (const TapPixels pairs(shape, tap); pairs.count() > 0) {
      multiply({.rows = pairs.count(),
                .columns = shape.out_channels,
                .depth = shape.in_channels,
                .left = pairs.gather(Side::input, data.input, inputs),
                .right = {data.weight + (tap * shape.in_channels), 1, depth},
                .out = {outputs.data(), shape.out_channels}});
      pairs.scatter(Side::output, outputs, data.output);
    }
  }
  return is_finite(data.output, pixels * shape.out_channels);
}

void add_tap_gradients(const ConvShape& shape, Index tap, const ConvBackward& data) {
  const TapPixels pairs(shape, tap);
  const Index depth = shape.taps() * shape.in_channels;
  const Index offset = tap * shape.in_channels;
  const Scratch inputs(pairs.count() * shape.in_channels);
  const Scratch outputs(pairs.count() * shape.out_channels);
  const auto grad = pairs.gather(Side::output, data.grad_output, outputs);
  if (data.grad_weight != nullptr && pairs.count() == 0) {
    const float zero = 0;
    copy_matrix({&zero, 0, 0}, shape.out_channels, shape.in_channels,
                {data.grad_weight + offset, depth});
  } else if (data.grad_weight != nullptr) {
    multiply({.rows = shape.out_channels,
              .columns = shape.in_channels,
              .depth = pairs.count(),
              .left = grad.transposed(),
              .right = pairs.gather(Side::input, data.input, inputs),
              .out = {data.grad_weight + offset, depth}});
  }
  if (data.grad_input != nullptr && pairs.count() > 0) {
    multiply({.rows = pairs.count(),
              .columns = shape.in_channels,
              .depth = shape.out_channels,
              .left = grad,
              .right = {data.weight + offset, depth},
              .out = {inputs.data(), shape.in_channels}});
    pairs.scatter(Side::input, inputs, data.grad_input);
  }
}

bool backward_by_taps(const ConvShape& shape, const ConvBackward& data) {
  const Index inputs = shape.images * shape.in_pixels() * shape.in_channels;
  const Index wanted_inputs = data.grad_input != nullptr ? inputs : 0;
  std::fill_n(data.grad_input, wanted_inputs, 0.0F);
  for (Index tap = 0; tap < shape.taps(); ++tap) {
    add_tap_gradients(shape, tap, data);
  }
  return is_finite(data.grad_output, shape.images * shape.out_pixels() * shape.out_channels) &&
         is_finite(data.grad_input, wanted_inputs) &&
         is_finite(data.input, data.grad_weight != nullptr ? inputs : 0);
}

}  // namespace

const ConvAlgorithm kTapConv{.forward = forward_by_taps, .backward = backward_by_taps};

bool suits_taps(const ConvShape& shape) {
  constexpr Index kLeastChannels = 32;
  Index pairs = 0;
  for (Index tap = 0; tap < shape.taps(); ++tap) {
    pairs += TapPixels(shape, tap).count();
  }
  return shape.in_channels >= kLeastChannels && shape.out_pixels() <= 16 &&
         3 * pairs < 2 * shape.images * shape.out_pixels() * shape.taps();
}

}  // namespace autotrainer::kernels
