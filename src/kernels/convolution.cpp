// Checks a convolution, picks its algorithm, and moves its operands to the algorithms' layout.
//
// A transposed convolution is the backward pass of the convolution that goes from its output to its
// input, so `Convolution::shape` describes that one.

#include "kernels/convolution.h"

#include <algorithm>
#include <cmath>

#include "kernels/vector/conv.h"

namespace autotrainer::kernels {
namespace {

using at::IntArrayRef;
using at::Tensor;

constexpr auto kPlanes = at::MemoryFormat::Contiguous;
constexpr auto kPixels = at::MemoryFormat::ChannelsLast;
constexpr Index kSmallPixels = 16;

/// Returns one of the last two dimensions, or no value if torch would refuse it.
std::optional<Axis> axis_of(const Tensor& input, const Tensor& weight, const ConvGeometry& geometry,
                            Index dimension) {
  const auto pick = [&](IntArrayRef values) { return values[(dimension - 2) % values.size()]; };
  Axis axis{.size = input.size(dimension),
            .kernel = weight.size(dimension),
            .stride = pick(geometry.stride),
            .padding = pick(geometry.padding),
            .dilation = pick(geometry.dilation)};
  const Index span = (axis.dilation * (axis.kernel - 1)) + 1;
  const Index extra = pick(geometry.output_padding);
  if (geometry.transposed) {
    axis.outputs = axis.size;
    axis.size = ((axis.outputs - 1) * axis.stride) - (2 * axis.padding) + span + extra;
    return axis.size > 0 && extra < axis.stride ? std::optional(axis) : std::nullopt;
  }
  const Index room = axis.size + (2 * axis.padding) - span;
  axis.outputs = (room / axis.stride) + 1;
  return room >= 0 && extra == 0 ? std::optional(axis) : std::nullopt;
}

/// Returns no value for a convolution that is invalid, or has other groups than our kernels.
std::optional<ConvShape> shape_of(const Tensor& input, const Tensor& weight,
                                  const ConvGeometry& geometry) {
  const Index dimensions = input.dim() - 2;
  if ((dimensions != 1 && dimensions != 2) || !has_values(input, input.dim()) ||
      !has_values(weight, input.dim()) || !covers(geometry.stride, dimensions, 1) ||
      !covers(geometry.padding, dimensions, 0) || !covers(geometry.dilation, dimensions, 1) ||
      !covers(geometry.output_padding, dimensions, 0)) {
    return std::nullopt;
  }
  const Index groups = geometry.groups;
  const bool is_depthwise = weight.size(0) == groups && weight.size(1) == 1;
  const auto rows = dimensions == 1 ? Axis() : axis_of(input, weight, geometry, 2);
  const auto columns = axis_of(input, weight, geometry, input.dim() - 1);
  if ((groups != 1 && !is_depthwise) || !rows || !columns) {
    return std::nullopt;
  }
  const ConvShape shape{.images = input.size(0),
                        .in_channels = weight.size(1) * groups,
                        .out_channels = weight.size(0),
                        .rows = *rows,
                        .columns = *columns};
  const Index channels = geometry.transposed ? shape.out_channels : shape.in_channels;
  return input.size(1) == channels ? std::optional(shape) : std::nullopt;
}

/// Returns a 1-D operand as a 2-D one with a single row.
Tensor as_image(const Tensor& tensor) { return tensor.dim() == 3 ? tensor.unsqueeze(2) : tensor; }

/// Returns whether a sample of the weights has few repeats. Other filters were made by hand or
/// quantized, and a script may count on their exact zeros and whole numbers, as with a mask.
bool looks_learned(const Tensor& weight) {
  if (!are_fp32(weight) || !weight.is_non_overlapping_and_dense()) {
    return false;
  }
  std::array<float, 32> sample{};
  const float* values = floats_of(weight);
  for (Index i = 0; i < std::ssize(sample); ++i) {
    const float value = values[i * weight.numel() / std::ssize(sample)];
    sample[i] = std::isnan(value) ? 0 : value;
  }
  std::ranges::sort(sample);
  return std::ranges::unique(sample).size() < sample.size() / 2;
}

const ConvAlgorithm& algorithm_for(const ConvShape& shape, const Tensor& weight,
                                   bool is_depthwise) {
  if (is_depthwise) {
    return kDepthwiseConv;
  }
  if (suits_winograd(shape) && looks_learned(weight)) {
    return kWinogradConv;
  }
  return suits_taps(shape) ? kTapConv : kPatchConv;
}

/// A valid convolution that one of our algorithms can compute.
class Convolution {
 public:
  static std::optional<Convolution> of(ConvKind kind, const Tensor& input, const Tensor& weight,
                                       const ConvGeometry& geometry) {
    const auto shape = shape_of(input, weight, geometry);
    if (!shape) {
      return std::nullopt;
    }
    const bool is_small = shape->out_pixels() <= kSmallPixels && input.dim() == 4 &&
                          geometry.groups == 1 && !geometry.transposed;
    // The convolutions of a second derivative have whole feature maps as filters. The patches of
    // those would take more memory than the images.
    constexpr Index kMostTaps = 256;
    const bool fits = shape->taps() <= kMostTaps && is_small == (kind == ConvKind::small);
    if (!fits) {
      return std::nullopt;
    }
    const Convolution convolution(*shape, input, weight, geometry);
    return convolution.has_short_lines() ? std::optional(convolution) : std::nullopt;
  }

  std::vector<Index> output_sizes() const {
    auto sizes = image_sizes(/*of_source=*/is_transposed_);
    if (is_line_) {
      sizes.erase(sizes.begin() + 2);
    }
    return sizes;
  }

  Attempt<Tensor> forward(const Tensor& input, const Tensor& weight, const Tensor& bias) const {
    const auto images = laid_out(as_image(input), kPixels);
    const auto filters = filters_of(weight);
    const auto output = new_floats(image_sizes(/*of_source=*/is_transposed_), kPixels);
    if (!(is_transposed_ ? algorithm().backward(shape_, {.grad_output = floats_of(images),
                                                         .weight = floats_of(filters),
                                                         .grad_input = floats_in(output)})
                         : algorithm().forward(shape_, {.input = floats_of(images),
                                                        .weight = floats_of(filters),
                                                        .bias = floats_of(bias),
                                                        .output = floats_in(output)}))) {
      return kNotFinite;
    }
    auto result = as_torch_has_it(output);
    if (is_transposed_ && bias.defined()) {
      result.add_(is_line_ ? bias.view({-1, 1}) : bias.view({-1, 1, 1}));
    }
    return result;
  }

  Attempt<Gradients> backward(const Tensor& grad_output, const Tensor& input, const Tensor& weight,
                              std::array<bool, 3> wanted) const {
    auto grad = laid_out(as_image(grad_output), kPixels);
    auto images = wanted[1] ? laid_out(as_image(input), kPixels) : Tensor();
    const auto filters = wanted[0] ? filters_of(weight) : Tensor();
    const auto grad_input = new_floats_if(wanted[0], as_image(input).sizes(), kPixels);
    const auto grad_filters =
        new_floats_if(wanted[1], filter_sizes(), shape_.grad_weight_in_planes ? kPlanes : kPixels);
    if (!compute_gradients({.grad_output = floats_of(grad),
                            .input = floats_of(images),
                            .weight = floats_of(filters),
                            .grad_input = floats_in(grad_input),
                            .grad_weight = floats_in(grad_filters)})) {
      return kNotFinite;
    }
    const auto grad_bias = new_floats_if(wanted[2], {grad.size(1)});
    if (wanted[2]) {
      sum_rows(floats_of(grad), grad.numel() / grad.size(1), grad.size(1), floats_in(grad_bias));
    }
    grad.reset();  // These may be copies, whose memory the results can reuse.
    images.reset();
    return Gradients{as_torch_has_it(grad_input), as_torch_has_it(as_weight(grad_filters)),
                     grad_bias};
  }

 private:
  Convolution(const ConvShape& shape, const Tensor& input, const Tensor& weight,
              const ConvGeometry& geometry)
      : shape_(shape),
        is_line_(input.dim() == 3),
        is_transposed_(geometry.transposed),
        is_depthwise_(geometry.groups != 1),
        algorithm_(&algorithm_for(shape, weight, is_depthwise_)),
        format_(input.suggest_memory_format() == kPixels ? kPixels
                                                         : weight.suggest_memory_format()) {
    shape_.weight_in_planes = algorithm().takes_planes && weight.is_contiguous();
    shape_.grad_weight_in_planes = algorithm().takes_planes && format_ == kPlanes;
  }

  const ConvAlgorithm& algorithm() const { return *algorithm_; }

  /// Each thread holds the patches or the taps of a whole line, which a long signal makes huge.
  bool has_short_lines() const {
    const Index taps = shape_.columns.outputs * shape_.taps();
    if (is_depthwise_) {
      return taps <= 1 << 16;
    }
    return algorithm_ != &kPatchConv || shape_.taps() == 1 || taps * shape_.in_channels <= 1 << 20;
  }

  bool compute_gradients(const ConvBackward& data) const {
    if (!is_transposed_) {
      return algorithm().backward(shape_, data);
    }
    return (data.grad_input == nullptr ||
            algorithm().forward(
                shape_,
                {.input = data.grad_output, .weight = data.weight, .output = data.grad_input})) &&
           (data.grad_weight == nullptr ||
            algorithm().backward(shape_, {.grad_output = data.input,
                                          .input = data.grad_output,
                                          .grad_weight = data.grad_weight}));
  }

  std::vector<Index> image_sizes(bool of_source) const {
    if (of_source) {
      return {shape_.images, shape_.in_channels, shape_.rows.size, shape_.columns.size};
    }
    return {shape_.images, shape_.out_channels, shape_.rows.outputs, shape_.columns.outputs};
  }

  // Depthwise filters are a single image, whose channels are the convolution's.
  std::vector<Index> filter_sizes() const {
    return {is_depthwise_ ? 1 : shape_.out_channels, shape_.in_channels, shape_.rows.kernel,
            shape_.columns.kernel};
  }
  Tensor filters_of(const Tensor& weight) const {
    return laid_out(is_depthwise_ ? as_image(weight).transpose(0, 1) : as_image(weight),
                    shape_.weight_in_planes ? kPlanes : kPixels);
  }
  Tensor as_weight(const Tensor& filters) const {
    return is_depthwise_ && filters.defined() ? laid_out(filters, kPlanes).transpose(0, 1)
                                              : filters;
  }

  /// Returns a result in the layout that torch would choose, on which later code may rely.
  Tensor as_torch_has_it(const Tensor& result) const {
    auto laid = as_result(result, format_);
    return is_line_ && laid.defined() ? laid.squeeze(2) : laid;
  }

  ConvShape shape_;
  bool is_line_;
  bool is_transposed_;
  bool is_depthwise_;
  const ConvAlgorithm* algorithm_;
  at::MemoryFormat format_;
};

/// Returns why a convolution cannot be served. `third` is the bias or the output's gradient.
std::optional<Declined> operand_obstacle(const Tensor& input, const Tensor& weight,
                                         const Tensor& third) {
  if (!are_fp32(input, weight, third)) {
    return kNotFp32;
  }
  const bool is_unclear = input.dim() == 3
                              ? !weight.is_contiguous() || has_unclear_layout(as_image(weight)) ||
                                    as_image(weight).suggest_memory_format() == kPixels
                              : has_unclear_layout(input) || has_unclear_layout(weight);
  return is_unclear ? std::optional(kUnclearLayout) : std::nullopt;
}

}  // namespace

Attempt<Tensor> convolution(ConvKind kind, const Tensor& input, const Tensor& weight,
                            const Tensor& bias, const ConvGeometry& geometry) {
  const auto call = Convolution::of(kind, input, weight, geometry);
  if (!call || (bias.defined() && (bias.dim() != 1 || bias.size(0) != call->output_sizes()[1]))) {
    return Declined{};
  }
  if (const auto obstacle = operand_obstacle(input, weight, bias)) {
    return *obstacle;
  }
  return call->forward(input, weight, laid_out(bias, kPlanes));
}

Attempt<Gradients> convolution_backward(ConvKind kind, const Tensor& grad_output,
                                        const Tensor& input, const Tensor& weight,
                                        const ConvGeometry& geometry, std::array<bool, 3> wanted) {
  const auto call = Convolution::of(kind, input, weight, geometry);
  if (!call || !grad_output.defined() || grad_output.sizes() != IntArrayRef(call->output_sizes())) {
    return Declined{};
  }
  if (const auto obstacle = operand_obstacle(input, weight, grad_output)) {
    return *obstacle;
  }
  return call->backward(grad_output, input, weight, wanted);
}

}  // namespace autotrainer::kernels
