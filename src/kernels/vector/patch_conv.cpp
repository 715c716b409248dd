// Computes a convolution as products of its weights with blocks of image patches.

#include "kernels/vector/conv.h"
#include "kernels/vector/product.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/vector/patch_conv.cpp"
#include <hwy/foreach_target.h>

#include "kernels/vector/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace autotrainer::kernels::HWY_NAMESPACE {
namespace {

/// Calls `visit(offset in the patches, offset in the image's row, length)` for each run of floats
/// that one row of taps reads along one line of outputs.
template <typename Visit>
HWY_INLINE void for_each_run(const ConvShape& shape, Index patch_stride, Visit visit) {
  const Axis columns = shape.columns;
  const Index channels = shape.in_channels;
  for (Index output = 0; output < columns.outputs; ++output) {
    const Share taps = columns.taps_of(output);
    const Index together = columns.dilation == 1 ? taps.size() : 1;
    for (Index tap = taps.begin; tap < taps.end; tap += together) {
      visit((output * patch_stride) + (tap * channels), columns.source(output, tap) * channels,
            together * channels);
    }
  }
}

HWY_INLINE void clear(float* values, Index count) {
  for_each_vector(count,
                  [&](Index i, auto lanes) VECTOR_LAMBDA { lanes.store(zeros(), values + i); });
}

}  // namespace

/// Copies the patches of a line of outputs, which is one row of one image.
void unfold_line(const ConvShape& shape, const float* images, Index line, Rows patches) {
  const Axis rows = shape.rows;
  const Axis columns = shape.columns;
  const Index row_floats = columns.size * shape.in_channels;
  const Index tap_row_floats = columns.kernel * shape.in_channels;
  const float* image = images + (line / rows.outputs * rows.size * row_floats);
  const Share taps = rows.taps_of(line % rows.outputs);
  for (Index output = 0; output < columns.outputs; ++output) {
    if (taps.size() < rows.kernel || columns.taps_of(output).size() < columns.kernel) {
      clear(patches.row(output), rows.kernel * tap_row_floats);
    }
  }
  const float* first = image + (rows.source(line % rows.outputs, taps.begin) * row_floats);
  const Index step = rows.dilation * row_floats;
  for_each_run(shape, patches.stride, [&](Index in_patch, Index in_row, Index n) VECTOR_LAMBDA {
    float* to = patches.data + in_patch + (taps.begin * tap_row_floats);
    for_each_vector(n, [&](Index i, auto lanes) VECTOR_LAMBDA {
      for (Index tap = 0; tap < taps.size(); ++tap) {
        lanes.store(lanes.load(first + (tap * step) + in_row + i), to + (tap * tap_row_floats) + i);
      }
    });
  });
}

/// Adds the patches of a line of outputs to their image, which its first line clears.
void fold_line(const ConvShape& shape, Rows patches, Index line, float* images) {
  const Axis rows = shape.rows;
  const Index row_floats = shape.columns.size * shape.in_channels;
  const Index tap_row_floats = shape.columns.kernel * shape.in_channels;
  float* image = images + (line / rows.outputs * rows.size * row_floats);
  if (line % rows.outputs == 0) {
    clear(image, rows.size * row_floats);
  }
  const Share taps = rows.taps_of(line % rows.outputs);
  float* first = image + (rows.source(line % rows.outputs, taps.begin) * row_floats);
  const Index step = rows.dilation * row_floats;
  for_each_run(shape, patches.stride, [&](Index in_patch, Index in_row, Index n) VECTOR_LAMBDA {
    const float* from = patches.data + in_patch + (taps.begin * tap_row_floats);
    for_each_vector(n, [&](Index i, auto lanes) VECTOR_LAMBDA {
      for (Index tap = 0; tap < taps.size(); ++tap) {
        float* to = first + (tap * step) + in_row + i;
        lanes.store(lanes.load(to) + lanes.load(from + (tap * tap_row_floats) + i), to);
      }
    });
  });
}

}  // namespace autotrainer::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace autotrainer::kernels {

HWY_EXPORT(unfold_line);
HWY_EXPORT(fold_line);

namespace {

/// Cuts a convolution into blocks of whole lines of outputs.
///
/// With small weights each thread takes some images through all steps, within its own cache. With
/// large ones, or few images, all threads share each step of a larger block.
class PatchBlocks {
 public:
  explicit PatchBlocks(const ConvShape& shape)
      : depth(shape.taps() * shape.in_channels),
        is_pointwise(shape.taps() == 1 && reads_each_pixel(shape.rows) &&
                     reads_each_pixel(shape.columns)),
        stride(is_pointwise ? depth : spread_stride(depth)),
        shape_(shape) {
    constexpr Index kSmallWeights = Index{160} * 1024;
    constexpr Index kOwnFloats = Index{48} * 1024;
    constexpr Index kSharedFloats = Index{1024} * 1024;
    const Index all = shape.images * shape.out_pixels();
    const Index threads = parts_for(all, cost_of_product(all, shape.out_channels + 16, depth));
    const bool is_own = shape.divides_among(threads) && depth * shape.out_channels <= kSmallWeights;
    parts = is_own ? threads : 1;
    const Index pixels =
        std::max<Index>(96, (is_own ? kOwnFloats : kSharedFloats) / (stride + shape.out_channels));
    const Index lines = divide_up(shape.images, parts) * shape.rows.outputs;
    lines_ = divide_up(lines, divide_up(lines, divide_up(pixels, shape.columns.outputs)));
  }

  Scratch make_patches() const { return Scratch(is_pointwise ? 0 : pixels_of(lines_) * stride); }
  bool is_single() const { return lines_ * parts >= shape_.images * shape_.rows.outputs; }
  Index pixels_of(Index lines) const { return lines * shape_.columns.outputs; }

  void for_each_block(Share images, SharedWork work) const {
    const Index end = images.end * shape_.rows.outputs;
    for (Index line = images.begin * shape_.rows.outputs; line < end; line += lines_) {
      work({.begin = line, .end = std::min(end, line + lines_)});
    }
  }

  Matrix unfold(const float* images, Share lines, const Scratch& patches) const {
    if (is_pointwise) {
      return {images + (pixels_of(lines.begin) * depth), depth};
    }
    in_parallel(lines.size(), pixels_of(lines.size()) * depth, [&](Share own) {
      for (Index i = own.begin; i < own.end; ++i) {
        HWY_DYNAMIC_DISPATCH(unfold_line)(shape_, images, lines.begin + i, rows_of(patches, i));
      }
    });
    return {patches.data(), stride};
  }

  /// Patches overlap within an image, so only one thread may add to it.
  void fold(const Scratch& patches, Share lines, float* images) const {
    const Index height = shape_.rows.outputs;
    const Index first = lines.begin / height;
    in_parallel(
        divide_up(lines.end, height) - first, pixels_of(lines.size()) * depth, [&](Share own) {
          const Index end = std::min(lines.end, (first + own.end) * height);
          for (Index i = std::max(lines.begin, (first + own.begin) * height); i < end; ++i) {
            HWY_DYNAMIC_DISPATCH(fold_line)(shape_, rows_of(patches, i - lines.begin), i, images);
          }
        });
  }

  Index depth;        ///< The floats of a patch.
  bool is_pointwise;  ///< The images are their own patches.
  Index stride;
  Index parts = 1;

 private:
  static bool reads_each_pixel(const Axis& axis) {
    return axis.stride == 1 && axis.padding == 0 && axis.outputs == axis.size;
  }
  Rows rows_of(const Scratch& patches, Index line) const {
    return {patches.data() + (pixels_of(line) * stride), stride};
  }

  ConvShape shape_;
  Index lines_ = 1;
};

bool forward_by_patches(const ConvShape& shape, const ConvForward& data) {
  const PatchBlocks blocks(shape);
  const Index channels = shape.out_channels;
  // Each product would turn the weights for itself, so that is done once if there are several.
  const Scratch turned(blocks.is_single() ? 0 : blocks.depth * channels);
  transpose_each(data.weight, blocks.is_single() ? 0 : 1, channels, blocks.depth, turned.data());
  const auto filters =
      blocks.is_single() ? Matrix{data.weight, 1, blocks.depth} : Matrix{turned.data(), channels};
  in_parts(blocks.parts, shape.images, [&](Share images) {
    const auto patches = blocks.make_patches();
    blocks.for_each_block(images, [&](Share lines) {
      multiply({.rows = blocks.pixels_of(lines.size()),
                .columns = channels,
                .depth = blocks.depth,
                .left = blocks.unfold(data.input, lines, patches),
                .right = filters,
                .out = Rows{data.output, channels}.from(blocks.pixels_of(lines.begin), 0),
                .start = {data.bias, 0}});
    });
  });
  return blocks.is_pointwise || is_finite(data.weight, blocks.depth * channels);
}

/// Adds a block's part to each gradient that is wanted, while the block is in the cache.
void add_gradients(const ConvShape& shape, const PatchBlocks& blocks, Share lines,
                   const Scratch& patches, const ConvBackward& data) {
  const Index pixels = blocks.pixels_of(lines.size());
  const Index first = blocks.pixels_of(lines.begin);
  const auto grad = Matrix{data.grad_output, shape.out_channels}.from(first, 0);
  if (data.grad_weight != nullptr) {
    multiply({.rows = shape.out_channels,
              .columns = blocks.depth,
              .depth = pixels,
              .left = grad.transposed(),
              .right = blocks.unfold(data.input, lines, patches),
              .out = {data.grad_weight, blocks.depth},
              .start = {data.grad_weight, blocks.depth}});
  }
  if (data.grad_input != nullptr) {
    float* out = blocks.is_pointwise ? data.grad_input + (first * blocks.depth) : patches.data();
    multiply({.rows = pixels,
              .columns = blocks.depth,
              .depth = shape.out_channels,
              .left = grad,
              .right = {data.weight, blocks.depth},
              .out = {out, blocks.stride}});
    if (!blocks.is_pointwise) {
      blocks.fold(patches, lines, data.grad_input);
    }
  }
}

bool backward_by_patches(const ConvShape& shape, const ConvBackward& data) {
  const PatchBlocks blocks(shape);
  const Index weights = blocks.depth * shape.out_channels;
  const Index summed = data.grad_weight != nullptr ? weights : 0;
  const PartialSums sums(blocks.parts, summed, data.grad_weight);
  in_parts(blocks.parts, shape.images, [&](Share images) {
    const auto patches = blocks.make_patches();
    auto own = data;
    own.grad_weight = summed > 0 ? sums.begin(images.part) : nullptr;
    blocks.for_each_block(images,
                          [&](Share lines) { add_gradients(shape, blocks, lines, patches, own); });
  });
  sums.finish();
  return blocks.is_pointwise || (is_finite(data.grad_weight, summed) &&
                                 is_finite(data.weight, data.grad_input != nullptr ? weights : 0));
}

}  // namespace

const ConvAlgorithm kPatchConv{.forward = forward_by_patches, .backward = backward_by_patches};

}  // namespace autotrainer::kernels
#endif
