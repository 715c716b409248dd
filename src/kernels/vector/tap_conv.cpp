// Computes a convolution on a tiny feature map tap by tap. There most taps see only padding for
// most outputs, and the weights are far larger than the images. So the weights pass through the
// cache once, in tiles, in whichever layout they have.

#include <vector>

#include "kernels/vector/conv.h"
#include "kernels/vector/product.h"

namespace autotrainer::kernels {
namespace {

constexpr Index kTileOutputs = 64;
constexpr Index kTileFloats = Index{40} * 1024;

/// The pairs of an input pixel and an output pixel that the taps join, in all images.
class TapPairs {
 public:
  explicit TapPairs(const ConvShape& shape) {
    const Axis& rows = shape.rows;
    const Axis& columns = shape.columns;
    for (Index tap = 0; tap < shape.taps(); ++tap) {
      const Index first = count();
      const Share down = rows.outputs_of(tap / columns.kernel);
      const Share across = columns.outputs_of(tap % columns.kernel);
      for (Index i = 0; i < down.size() * across.size(); ++i) {
        const Index row = down.begin + (i / across.size());
        const Index column = across.begin + (i % across.size());
        const Index source = (rows.source(row, tap / columns.kernel) * columns.size) +
                             columns.source(column, tap % columns.kernel);
        for (Index image = 0; image < shape.images; ++image) {
          inputs.push_back((image * shape.in_pixels()) + source);
          outputs.push_back((image * shape.out_pixels()) + (row * columns.outputs) + column);
        }
      }
      if (count() > first) {
        of_taps.push_back({.part = tap, .begin = first, .end = count()});
      }
    }
  }

  Index count() const { return std::ssize(inputs); }

  std::vector<Index> inputs;
  std::vector<Index> outputs;
  std::vector<Share> of_taps;  ///< The part of each is its tap. Taps without a pair are left out.
};

/// A matrix with a row for each pair, which holds the channels of one of its pixels.
class PairRows {
 public:
  PairRows(const std::vector<Index>& pixels, Index channels)
      : pixels_(&pixels),
        channels_(channels),
        memory_(std::ssize(pixels) * spread_stride(channels)) {}

  Rows rows() const { return {memory_.data(), spread_stride(channels_)}; }

  void gather(const float* images) const {
    in_parallel(std::ssize(*pixels_), std::ssize(*pixels_) * channels_, [&](Share own) {
      for (Index pair = own.begin; pair < own.end; ++pair) {
        std::copy_n(images + ((*pixels_)[pair] * channels_), channels_, rows().row(pair));
      }
    });
  }

  /// Adds some channels of each row to its pixel.
  void scatter(Share channels, float* images) const {
    for (Index pair = 0; pair < std::ssize(*pixels_); ++pair) {
      add_to(images + ((*pixels_)[pair] * channels_) + channels.begin,
             rows().row(pair) + channels.begin, channels.size());
    }
  }

 private:
  const std::vector<Index>* pixels_;
  Index channels_;
  Scratch memory_;
};

/// A copy of some input and output channels of the weights, with the output channels innermost.
class WeightTile {
 public:
  explicit WeightTile(const ConvShape& shape)
      : shape_(shape),
        most_inputs_(std::max<Index>(16, kTileFloats / kTileOutputs / shape.taps() / 16 * 16)),
        memory_(most_inputs_ * shape.taps() * kTileOutputs) {}

  /// Calls `visit` with `inputs` and `outputs` set to each tile of these channels.
  template <typename Visit>
  void for_each(Share all_inputs, Share all_outputs, Visit visit) {
    for (Index output = all_outputs.begin; output < all_outputs.end; output += kTileOutputs) {
      outputs = {.begin = output, .end = std::min(all_outputs.end, output + kTileOutputs)};
      for (Index input = all_inputs.begin; input < all_inputs.end; input += most_inputs_) {
        inputs = {.begin = input, .end = std::min(all_inputs.end, input + most_inputs_)};
        visit();
      }
    }
  }

  /// Returns the matrix of one tap, with a row for each input channel.
  Rows of(Index tap) const {
    return {memory_.data() + (tap * kTileOutputs), shape_.taps() * kTileOutputs};
  }

  void load(const float* weights, bool are_planes) const {
    for_each_piece(are_planes, [&](Index offset, Index filters, Index length, Rows own) {
      copy_matrix({weights + offset, 1, depth()}, length, filters, own);
    });
  }

  void store(float* weights, bool are_planes) const {
    for_each_piece(are_planes, [&](Index offset, Index filters, Index length, Rows own) {
      copy_matrix(own.read().transposed(), filters, length, {weights + offset, depth()});
    });
  }

  void clear() const { std::fill_n(memory_.data(), most_inputs_ * of(0).stride, 0.0F); }

  Share inputs;
  Share outputs;

 private:
  Index depth() const { return shape_.taps() * shape_.in_channels; }

  /// Visits contiguous runs of a few filters at a time, which the processor can then prefetch.
  template <typename Visit>
  void for_each_piece(bool are_planes, Visit visit) const {
    constexpr Index kFilters = 16;
    for (Index first = 0; first < outputs.size(); first += kFilters) {
      const Index filters = std::min(kFilters, outputs.size() - first);
      const Index offset = (outputs.begin + first) * depth();
      if (are_planes) {
        visit(offset + (inputs.begin * shape_.taps()), filters, inputs.size() * shape_.taps(),
              Rows{memory_.data() + first, kTileOutputs});
      }
      for (Index tap = 0; !are_planes && tap < shape_.taps(); ++tap) {
        visit(offset + (tap * shape_.in_channels) + inputs.begin, filters, inputs.size(),
              of(tap).from(0, first));
      }
    }
  }

  ConvShape shape_;
  Index most_inputs_;
  Scratch memory_;
};

/// Shares some channels among the threads, in whole vectors.
void for_channels_in_parallel(Index channels, const ConvShape& shape, Index pairs,
                              SharedWork work) {
  constexpr Index kVector = 16;
  const Index cost =
      cost_of_product(pairs + (16 * shape.taps()), shape.in_channels, shape.out_channels);
  in_parallel(divide_up(channels, kVector), cost, [&](Share own) {
    work({.begin = own.begin * kVector, .end = std::min(channels, own.end * kVector)});
  });
}

bool forward_by_taps(const ConvShape& shape, const ConvForward& data) {
  const TapPairs pairs(shape);
  const PairRows inputs(pairs.inputs, shape.in_channels);
  const PairRows outputs(pairs.outputs, shape.out_channels);
  const Index pixels = shape.images * shape.out_pixels();
  const std::vector<float> zeros(shape.out_channels);
  inputs.gather(data.input);
  for_channels_in_parallel(shape.out_channels, shape, pairs.count(), [&](Share own) {
    WeightTile tile(shape);
    tile.for_each({.end = shape.in_channels}, own, [&] {
      tile.load(data.weight, shape.weight_in_planes);
      for (const Share& tap : pairs.of_taps) {
        const Rows out = outputs.rows().from(tap.begin, tile.outputs.begin);
        multiply({.rows = tap.size(),
                  .columns = tile.outputs.size(),
                  .depth = tile.inputs.size(),
                  .left = inputs.rows().from(tap.begin, tile.inputs.begin).read(),
                  .right = tile.of(tap.part).read(),
                  .out = out,
                  .start = tile.inputs.begin > 0 ? out.read() : Matrix{}});
      }
    });
    copy_matrix({(data.bias != nullptr ? data.bias : zeros.data()) + own.begin, 0}, pixels,
                own.size(), {data.output + own.begin, shape.out_channels});
    outputs.scatter(own, data.output);
  });
  return is_finite(data.output, pixels * shape.out_channels);
}

void input_gradient_by_taps(const ConvShape& shape, const TapPairs& pairs, const PairRows& grads,
                            const ConvBackward& data) {
  const PairRows inputs(pairs.inputs, shape.in_channels);
  const std::vector<float> zeros(shape.in_channels);
  // The products are transposed, since a tile's output channels are its contiguous ones.
  const Index stride = spread_stride(pairs.count());
  const Scratch across((shape.in_channels + shape.out_channels) * stride);
  const Rows sums{across.data(), stride};
  const Rows grads_across = sums.from(shape.in_channels, 0);
  for_channels_in_parallel(shape.out_channels, shape, pairs.count(), [&](Share own) {
    copy_matrix(grads.rows().from(0, own.begin).read().transposed(), own.size(), pairs.count(),
                grads_across.from(own.begin, 0));
  });
  for_channels_in_parallel(shape.in_channels, shape, pairs.count(), [&](Share own) {
    WeightTile tile(shape);
    tile.for_each(own, {.end = shape.out_channels}, [&] {
      tile.load(data.weight, shape.weight_in_planes);
      for (const Share& tap : pairs.of_taps) {
        const Rows out = sums.from(tile.inputs.begin, tap.begin);
        multiply({.rows = tile.inputs.size(),
                  .columns = tap.size(),
                  .depth = tile.outputs.size(),
                  .left = tile.of(tap.part).read(),
                  .right = grads_across.from(tile.outputs.begin, tap.begin).read(),
                  .out = out,
                  .start = tile.outputs.begin > 0 ? out.read() : Matrix{}});
      }
    });
    copy_matrix(sums.from(own.begin, 0).read().transposed(), pairs.count(), own.size(),
                inputs.rows().from(0, own.begin));
    copy_matrix({zeros.data(), 0}, shape.images * shape.in_pixels(), own.size(),
                {data.grad_input + own.begin, shape.in_channels});
    inputs.scatter(own, data.grad_input);
  });
}

void weight_gradient_by_taps(const ConvShape& shape, const TapPairs& pairs, const PairRows& grads,
                             const ConvBackward& data) {
  const PairRows inputs(pairs.inputs, shape.in_channels);
  inputs.gather(data.input);
  for_channels_in_parallel(shape.out_channels, shape, pairs.count(), [&](Share own) {
    WeightTile tile(shape);
    tile.clear();
    tile.for_each({.end = shape.in_channels}, own, [&] {
      for (const Share& tap : pairs.of_taps) {
        multiply({.rows = tile.inputs.size(),
                  .columns = tile.outputs.size(),
                  .depth = tap.size(),
                  .left = inputs.rows().from(tap.begin, tile.inputs.begin).read().transposed(),
                  .right = grads.rows().from(tap.begin, tile.outputs.begin).read(),
                  .out = tile.of(tap.part)});
      }
      tile.store(data.grad_weight, shape.grad_weight_in_planes);
    });
  });
}

bool backward_by_taps(const ConvShape& shape, const ConvBackward& data) {
  const TapPairs pairs(shape);
  const PairRows grads(pairs.outputs, shape.out_channels);
  grads.gather(data.grad_output);
  if (data.grad_input != nullptr) {
    input_gradient_by_taps(shape, pairs, grads, data);
  }
  if (data.grad_weight != nullptr) {
    weight_gradient_by_taps(shape, pairs, grads, data);
  }
  const Index inputs = shape.images * shape.in_pixels() * shape.in_channels;
  return is_finite(data.grad_output, shape.images * shape.out_pixels() * shape.out_channels) &&
         is_finite(data.grad_input, data.grad_input != nullptr ? inputs : 0) &&
         is_finite(data.input, data.grad_weight != nullptr ? inputs : 0);
}

}  // namespace

const ConvAlgorithm kTapConv{
    .forward = forward_by_taps, .backward = backward_by_taps, .takes_planes = true};

bool suits_taps(const ConvShape& shape) {
  const auto pairs_along = [](const Axis& axis) {
    Index pairs = 0;
    for (Index tap = 0; tap < axis.kernel; ++tap) {
      pairs += axis.outputs_of(tap).size();
    }
    return pairs;
  };
  // The rows of all pairs must take little memory beside the weights.
  const Index pairs = shape.images * pairs_along(shape.rows) * pairs_along(shape.columns);
  const Index weights = shape.taps() * shape.in_channels * shape.out_channels;
  return shape.out_pixels() <= 16 && shape.taps() > 1 && pairs > 0 &&
         std::min(shape.in_channels, shape.out_channels) >= 32 &&
         pairs * (shape.in_channels + shape.out_channels) <= std::max<Index>(2 * weights, 1 << 16);
}

}  // namespace autotrainer::kernels
