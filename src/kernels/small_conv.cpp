#include "kernels/small_conv.h"

#include <ATen/ATen.h>
#include <ATen/ops/convolution_backward_compositeexplicitautograd_dispatch.h>
#include <ATen/ops/convolution_compositeexplicitautograd_dispatch.h>

#include "kernels/patches.h"
#include "speed/operator_override.h"

namespace autotrainer {
namespace {

using at::IntArrayRef;
using at::Tensor;

bool is_plain_image(const Tensor& tensor) {
  return tensor.dim() == 4 && tensor.numel() > 0 && tensor.scalar_type() == at::kFloat &&
         tensor.layout() == at::kStrided && tensor.is_cpu();
}

/// One number stands for both dimensions.
bool is_pair(IntArrayRef values) { return values.size() == 1 || values.size() == 2; }

/// Nothing where torch's kernel serves, which includes every call that it would refuse.
std::optional<Patches> patches_for(const Tensor& input, const Tensor& weight, IntArrayRef stride,
                                   IntArrayRef padding, IntArrayRef dilation, bool transposed,
                                   std::int64_t groups) {
  constexpr std::int64_t kMostPixels = 16;
  if (transposed || groups != 1 || !is_plain_image(input) || !is_plain_image(weight) ||
      input.size(1) != weight.size(1) || !is_pair(stride) || !is_pair(padding) ||
      !is_pair(dilation)) {
    return std::nullopt;
  }
  const auto axis = [&](int i) {
    return Axis{.size = input.size(2 + i),
                .kernel = weight.size(2 + i),
                .stride = stride[i % stride.size()],
                .padding = padding[i % padding.size()],
                .dilation = dilation[i % dilation.size()]};
  };
  const auto pixels = axis(0).outputs() * axis(1).outputs();
  if (pixels == 0 || pixels > kMostPixels) {
    return std::nullopt;
  }
  return Patches(axis(0), axis(1), /*channels_innermost=*/!weight.is_contiguous());
}

/// Torch's rule, on which the layers that follow and compiled code rely.
at::MemoryFormat result_format(const Tensor& input, const Tensor& weight) {
  const bool channels_last = input.suggest_memory_format() == at::MemoryFormat::ChannelsLast ||
                             weight.suggest_memory_format() == at::MemoryFormat::ChannelsLast;
  return channels_last ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::Contiguous;
}

Tensor in_format(const Tensor& tensor, at::MemoryFormat format) {
  return at::empty(tensor.sizes(), tensor.options(), format).copy_(tensor);
}

Tensor convolution(const Tensor& input, const Tensor& weight, const std::optional<Tensor>& bias,
                   IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation, bool transposed,
                   IntArrayRef output_padding, std::int64_t groups) {
  const auto patches = patches_for(input, weight, stride, padding, dilation, transposed, groups);
  const auto offset = bias.value_or(Tensor());
  const bool odd_bias = offset.defined() && (offset.scalar_type() != at::kFloat ||
                                             offset.dim() != 1 || offset.size(0) != weight.size(0));
  if (!patches || odd_bias) {
    return at::compositeexplicitautograd::convolution(input, weight, bias, stride, padding,
                                                      dilation, transposed, output_padding, groups);
  }
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const auto rows = patches->unfold(input);
  const auto filters = patches->filters(weight).t();
  const auto output = offset.defined() ? at::addmm(offset, rows, filters) : rows.mm(filters);
  return in_format(patches->as_output(output), result_format(input, weight));
}

std::tuple<Tensor, Tensor, Tensor> convolution_backward(
    const Tensor& grad_output, const Tensor& input, const Tensor& weight,
    at::OptionalIntArrayRef bias_sizes, IntArrayRef stride, IntArrayRef padding,
    IntArrayRef dilation, bool transposed, IntArrayRef output_padding, std::int64_t groups,
    std::array<bool, 3> wanted) {
  const auto patches = patches_for(input, weight, stride, padding, dilation, transposed, groups);
  if (!patches || !is_plain_image(grad_output)) {
    return at::compositeexplicitautograd::convolution_backward(
        grad_output, input, weight, bias_sizes, stride, padding, dilation, transposed,
        output_padding, groups, wanted);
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
  return {grad_input, grad_weight, wanted[2] ? grad.sum(0) : Tensor()};
}

/// Torch's are composite, so ours for the CPU take precedence.
Kernels& conv_kernels() {
  static auto* instance = new Kernels(c10::DispatchKey::CPU, [](torch::Library& library) {
    library.impl("convolution", TORCH_FN(convolution));
    library.impl("convolution_backward", TORCH_FN(convolution_backward));
  });
  return *instance;
}

}  // namespace

void enable_small_conv(bool on) { conv_kernels().enable(on); }

bool small_conv_enabled() { return conv_kernels().enabled(); }

}  // namespace autotrainer
