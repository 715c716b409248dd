// The technique "small_conv": torch's convolution operators call our kernels for tiny feature maps.

#include "kernels/small_conv.h"

#include <ATen/ops/convolution_backward_compositeexplicitautograd_dispatch.h>
#include <ATen/ops/convolution_compositeexplicitautograd_dispatch.h>

#include "speed/operator_override.h"
#include "speed/process_settings.h"

namespace autotrainer::small_conv_technique {
namespace {

using at::IntArrayRef;
using at::Tensor;

Candidates offer(const SearchContext& context) {
  const bool serves = context.gpu == nullptr && context.traits.image_weights;
  return serves ? Candidates{switch_on("small_conv")} : Candidates{};
}

OperatorOverride& operators();

// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
UseCount& uses = register_switch(
    {
        .key = "small_conv",
        .summary = "Computes a convolution with at most 16 output pixels as one matrix product.",
        .serves = Serves::operators,
        .exactness = Exactness::rounding,
        .guard =
            "Any call but an ungrouped fp32 2-D convolution of that size goes to torch's kernel.",
        .order = 60,
        .offer = offer,
    },
    [] { return operators().enabled(); }, [](bool on) { operators().enable(on); });

Tensor convolution(const Tensor& input, const Tensor& weight, const std::optional<Tensor>& bias,
                   IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation, bool transposed,
                   IntArrayRef output_padding, std::int64_t groups) {
  const ConvGeometry geometry{.stride = stride,
                              .padding = padding,
                              .dilation = dilation,
                              .transposed = transposed,
                              .groups = groups};
  if (auto output = small_conv(input, weight, bias.value_or(Tensor()), geometry)) {
    ++uses;
    return *std::move(output);
  }
  return at::compositeexplicitautograd::convolution(input, weight, bias, stride, padding, dilation,
                                                    transposed, output_padding, groups);
}

ConvGradients convolution_backward(const Tensor& grad_output, const Tensor& input,
                                   const Tensor& weight, at::OptionalIntArrayRef bias_sizes,
                                   IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation,
                                   bool transposed, IntArrayRef output_padding, std::int64_t groups,
                                   std::array<bool, 3> wanted) {
  const ConvGeometry geometry{.stride = stride,
                              .padding = padding,
                              .dilation = dilation,
                              .transposed = transposed,
                              .groups = groups};
  if (auto gradients = small_conv_backward(grad_output, input, weight, geometry, wanted)) {
    ++uses;
    return *std::move(gradients);
  }
  return at::compositeexplicitautograd::convolution_backward(grad_output, input, weight, bias_sizes,
                                                             stride, padding, dilation, transposed,
                                                             output_padding, groups, wanted);
}

/// torch's own kernels are composite, so ours for the CPU take precedence.
OperatorOverride& operators() {
  static auto* instance = new OperatorOverride(c10::DispatchKey::CPU, [](torch::Library& library) {
    library.impl("convolution", TORCH_FN(convolution));
    library.impl("convolution_backward", TORCH_FN(convolution_backward));
  });
  return *instance;
}

}  // namespace
}  // namespace autotrainer::small_conv_technique
