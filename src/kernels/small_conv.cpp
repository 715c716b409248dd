// Computes a convolution on a tiny feature map, and its gradients, as matrix products.

#include "kernels/small_conv.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <atomic>
#include <optional>

#include "kernels/patches.h"
#include "kernels/relayout.h"

namespace autotrainer {
namespace {

using at::IntArrayRef;
using at::Tensor;

// The matrix of patches repeats each pixel for every tap, so it is made for a part of the batch at
// a time. The convolutions of a second derivative have whole feature maps as filters, and exceed
// the limit for one image.
constexpr std::int64_t kMostFloatsForImage = 1 << 19;
constexpr std::int64_t kMostFloatsAtOnce = 1 << 21;

// Whether NaN or infinity times padding counts as NaN depends on the algorithm that torch picks.
constexpr Declined kNotFinite{"a convolution met NaN or infinity"};

/// Whether a forward pass has met such a weight. Until then no backward pass searches for one.
std::atomic<bool> has_met_bad_weight = false;

bool is_image(const Tensor& tensor) {
  return tensor.defined() && tensor.dim() == 4 && tensor.numel() > 0;
}

/// Returns whether these cover two dimensions, within bounds. One number stands for both.
bool is_pair(IntArrayRef values, std::int64_t least, std::int64_t most = 1 << 15) {
  return (values.size() == 1 || values.size() == 2) &&
         std::ranges::all_of(values, [&](auto value) { return value >= least && value <= most; });
}

/// Returns no value for a convolution that is too large, of another kind, or invalid.
std::optional<Patches> patches_for(const Tensor& input, const Tensor& weight,
                                   const ConvGeometry& geometry) {
  constexpr std::int64_t kMostPixels = 16;
  if (geometry.transposed || geometry.groups != 1 || !is_image(input) || !is_image(weight) ||
      input.size(1) != weight.size(1) || !is_pair(geometry.stride, 1) ||
      !is_pair(geometry.padding, 0) || !is_pair(geometry.dilation, 1) ||
      !is_pair(geometry.output_padding, 0, 0)) {
    return std::nullopt;
  }
  const auto axis = [&](int i) {
    return Axis{.size = input.size(2 + i),
                .kernel = weight.size(2 + i),
                .stride = geometry.stride[i % geometry.stride.size()],
                .padding = geometry.padding[i % geometry.padding.size()],
                .dilation = geometry.dilation[i % geometry.dilation.size()]};
  };
  const auto pixels = axis(0).outputs() * axis(1).outputs();
  if (pixels == 0 || pixels > kMostPixels ||
      weight.numel() / weight.size(0) > kMostFloatsForImage / pixels) {
    return std::nullopt;
  }
  // The patches or the weights must be reordered, and the smaller matrix is the cheaper.
  const bool has_more_patches = input.size(0) * pixels >= weight.size(0);
  return Patches(axis(0), axis(1), !weight.is_contiguous() || has_more_patches);
}

bool suggests_channels_last(const Tensor& tensor) {
  return tensor.suggest_memory_format() == at::MemoryFormat::ChannelsLast;
}

/// Returns the layout that torch would choose, on which later layers and compiled code rely.
at::MemoryFormat result_format(const Tensor& input, const Tensor& weight) {
  return suggests_channels_last(input) || suggests_channels_last(weight)
             ? at::MemoryFormat::ChannelsLast
             : at::MemoryFormat::Contiguous;
}

/// Returns whether torch's tests of layout contradict each other, as they can for dimensions of
/// size 1. Its kernels then differ in the layout of their results.
bool has_unclear_layout(const Tensor& tensor) {
  return suggests_channels_last(tensor)
             ? tensor.numel() == tensor.size(0)
             : tensor.is_contiguous(at::MemoryFormat::ChannelsLast) && !tensor.is_contiguous();
}

/// Returns why a small convolution cannot be served, or an empty string. `third` is the bias or the
/// output's gradient.
std::string_view operand_obstacle(const Tensor& input, const Tensor& weight, const Tensor& third) {
  if (input.scalar_type() != at::kFloat || weight.scalar_type() != at::kFloat ||
      (third.defined() && third.scalar_type() != at::kFloat)) {
    return "a convolution is not in fp32";
  }
  return has_unclear_layout(input) || has_unclear_layout(weight)
             ? "the strides of a convolution's operand fit no single layout"
             : "";
}

/// Calls `visit` with a function that cuts one part out of a batch, for each of some equal parts.
template <typename Visit>
void for_each_part(const Patches& patches, const Tensor& input, Visit visit) {
  const auto images = input.size(0);
  const auto most = kMostFloatsAtOnce / patches.floats_for_image(input.size(1));
  const auto parts = (images + most - 1) / most;
  for (std::int64_t part = 0; part < parts; ++part) {
    visit([&](const Tensor& batch) {
      return parts == 1 ? batch
                        : batch.slice(0, images * part / parts, images * (part + 1) / parts);
    });
  }
}

ConvGradients conv_gradients(const Patches& patches, const Tensor& grad_output, const Tensor& input,
                             const Tensor& weight, const Tensor& filters,
                             std::array<bool, 3> wanted) {
  const auto format = result_format(input, weight);
  const auto grad = pixel_by_pixel(grad_output);
  const auto grad_input = wanted[0] ? at::empty(input.sizes(), input.options(), format) : Tensor();
  Tensor grad_filters;
  for_each_part(patches, input, [&](const auto& part_of) {
    const auto rows = part_of(grad).view({-1, weight.size(0)});
    if (wanted[0]) {
      const auto part = part_of(grad_input);
      copy_by_channel(part, patches.fold(rows.mm(filters), part.sizes()));
    }
    if (wanted[1]) {
      const auto unfolded = patches.unfold(part_of(input));
      grad_filters =
          grad_filters.defined() ? grad_filters.addmm_(rows.t(), unfolded) : rows.t().mm(unfolded);
    }
  });
  return {grad_input,
          wanted[1] ? patches.as_weight(grad_filters, weight.sizes(), format) : Tensor(),
          wanted[2] ? grad.view({-1, weight.size(0)}).sum(0) : Tensor()};
}

}  // namespace

Attempt<Tensor> small_conv(const Tensor& input, const Tensor& weight, const Tensor& bias,
                           const ConvGeometry& geometry) {
  const auto patches = patches_for(input, weight, geometry);
  if (!patches || (bias.defined() && (bias.dim() != 1 || bias.size(0) != weight.size(0)))) {
    return Declined{};
  }
  if (const auto reason = operand_obstacle(input, weight, bias); !reason.empty()) {
    return Declined{reason};
  }
  // A bad value in any tap that is computed shows in the output, which is far smaller.
  const auto filters = patches->filters(weight, /*checks=*/true);
  if (!filters.defined()) {
    has_met_bad_weight = true;
    return kNotFinite;
  }
  const auto output = at::empty(patches->output_sizes(input.size(0), weight.size(0)),
                                input.options(), result_format(input, weight));
  for_each_part(*patches, input, [&](const auto& part_of) {
    const auto rows = patches->unfold(part_of(input));
    const auto product = bias.defined() ? at::addmm(bias, rows, filters.t()) : rows.mm(filters.t());
    copy_by_channel(part_of(output), patches->as_output(product));
  });
  return has_finite_sum(output) ? Attempt<Tensor>(output) : kNotFinite;
}

Attempt<ConvGradients> small_conv_backward(const Tensor& grad_output, const Tensor& input,
                                           const Tensor& weight, const ConvGeometry& geometry,
                                           std::array<bool, 3> wanted) {
  const auto patches = patches_for(input, weight, geometry);
  if (!patches || !is_image(grad_output) ||
      grad_output.sizes() != IntArrayRef(patches->output_sizes(input.size(0), weight.size(0)))) {
    return Declined{};
  }
  if (const auto reason = operand_obstacle(input, weight, grad_output); !reason.empty()) {
    return Declined{reason};
  }
  const auto filters = wanted[0] ? patches->filters(weight, has_met_bad_weight) : Tensor();
  if (filters.defined() != wanted[0] || !has_finite_sum(grad_output) ||
      (wanted[1] && !has_finite_sum(input))) {
    return kNotFinite;
  }
  auto gradients = conv_gradients(*patches, grad_output, input, weight, filters, wanted);
  if (wanted[0] && !has_finite_sum(std::get<0>(gradients))) {
    return kNotFinite;
  }
  return gradients;
}

}  // namespace autotrainer
