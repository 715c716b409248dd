// Computes a convolution on a tiny feature map, and its gradients, as matrix products.

#include "kernels/small_conv.h"

#include <ATen/ATen.h>

#include "kernels/patches.h"

namespace autotrainer {
namespace {

using at::IntArrayRef;
using at::Tensor;

bool is_plain_image(const Tensor& tensor) {
  return tensor.dim() == 4 && tensor.numel() > 0 && tensor.scalar_type() == at::kFloat &&
         tensor.layout() == at::kStrided && tensor.is_cpu();
}

/// Returns whether these cover two dimensions. One number stands for both.
bool is_pair(IntArrayRef values) { return values.size() == 1 || values.size() == 2; }

/// Returns no value for a convolution that is too large, of another kind, or invalid.
std::optional<Patches> patches_for(const Tensor& input, const Tensor& weight,
                                   const ConvGeometry& geometry) {
  constexpr std::int64_t kMostPixels = 16;
  if (geometry.transposed || geometry.groups != 1 || !is_plain_image(input) ||
      !is_plain_image(weight) || input.size(1) != weight.size(1) || !is_pair(geometry.stride) ||
      !is_pair(geometry.padding) || !is_pair(geometry.dilation)) {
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
  if (pixels == 0 || pixels > kMostPixels) {
    return std::nullopt;
  }
  return Patches(axis(0), axis(1), /*channels_innermost=*/!weight.is_contiguous());
}

/// Returns the layout that torch would choose, on which later layers and compiled code rely.
at::MemoryFormat result_format(const Tensor& input, const Tensor& weight) {
  const bool channels_last = input.suggest_memory_format() == at::MemoryFormat::ChannelsLast ||
                             weight.suggest_memory_format() == at::MemoryFormat::ChannelsLast;
  return channels_last ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::Contiguous;
}

Tensor in_format(const Tensor& tensor, at::MemoryFormat format) {
  return at::empty(tensor.sizes(), tensor.options(), format).copy_(tensor);
}

}  // namespace

std::optional<Tensor> small_conv(const Tensor& input, const Tensor& weight, const Tensor& bias,
                                 const ConvGeometry& geometry) {
  const auto patches = patches_for(input, weight, geometry);
  if (!patches || (bias.defined() && (bias.scalar_type() != at::kFloat || bias.dim() != 1 ||
                                      bias.size(0) != weight.size(0)))) {
    return std::nullopt;
  }
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const auto rows = patches->unfold(input);
  const auto filters = patches->filters(weight).t();
  const auto output = bias.defined() ? at::addmm(bias, rows, filters) : rows.mm(filters);
  return in_format(patches->as_output(output), result_format(input, weight));
}

std::optional<ConvGradients> small_conv_backward(const Tensor& grad_output, const Tensor& input,
                                                 const Tensor& weight, const ConvGeometry& geometry,
                                                 std::array<bool, 3> wanted) {
  const auto patches = patches_for(input, weight, geometry);
  if (!patches || !is_plain_image(grad_output)) {
    return std::nullopt;
  }
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const auto format = result_format(input, weight);
  const auto grad = grad_output.permute({0, 2, 3, 1}).reshape({-1, weight.size(0)});
  Tensor grad_input;
  Tensor grad_weight;
  if (wanted[0]) {
    grad_input = in_format(patches->fold(grad.mm(patches->filters(weight)), input.sizes()), format);
  }
  if (wanted[1]) {
    grad_weight = patches->as_weight(grad.t().mm(patches->unfold(input)), weight.sizes(), format);
  }
  return ConvGradients{grad_input, grad_weight, wanted[2] ? grad.sum(0) : Tensor()};
}

}  // namespace autotrainer
