// The technique "small_conv": torch's convolution operators call our kernels for tiny feature maps.

#include "kernels/small_conv.h"

#include <ATen/Context.h>
#include <ATen/ops/convolution_backward_ops.h>
#include <ATen/ops/convolution_ops.h>

#include "device/tf32.h"
#include "speed/replace_operator.h"

namespace autotrainer::small_conv_technique {
namespace {

using at::IntArrayRef;
using at::Tensor;

/// Returns why torch's flags ask for other arithmetic than the kernels have, or an empty string.
std::string_view flag_obstacle() {
  if (!at::globalContext().userEnabledMkldnn() && at::hasMKLDNN()) {
    return "oneDNN is switched off, which asks for torch's own convolution";
  }
  return cpu_may_shorten_fp32() ? "oneDNN's fp32 precision is lowered" : "";
}

Candidates offer(const SearchContext& context) {
  if (context.gpu != nullptr || !context.traits.image_weights) {
    return {};
  }
  const auto deterministic = when(at::globalContext().deterministicAlgorithms(),
                                  "deterministic algorithms were asked for");
  return {switch_on("small_conv", first_of({deterministic, std::string(flag_obstacle())}))};
}

Attempt<Tensor> convolution(const Tensor& input, const Tensor& weight,
                            const std::optional<Tensor>& bias, IntArrayRef stride,
                            IntArrayRef padding, IntArrayRef dilation, bool transposed,
                            IntArrayRef output_padding, std::int64_t groups) {
  if (const auto reason = flag_obstacle(); !reason.empty()) {
    return Declined{reason};
  }
  return small_conv(input, weight, bias.value_or(Tensor()),
                    {.stride = stride,
                     .padding = padding,
                     .dilation = dilation,
                     .transposed = transposed,
                     .output_padding = output_padding,
                     .groups = groups});
}

Attempt<ConvGradients> convolution_backward(const Tensor& grad_output, const Tensor& input,
                                            const Tensor& weight,
                                            at::OptionalIntArrayRef /*bias_sizes*/,
                                            IntArrayRef stride, IntArrayRef padding,
                                            IntArrayRef dilation, bool transposed,
                                            IntArrayRef output_padding, std::int64_t groups,
                                            std::array<bool, 3> wanted) {
  if (const auto reason = flag_obstacle(); !reason.empty()) {
    return Declined{reason};
  }
  return small_conv_backward(grad_output, input, weight,
                             {.stride = stride,
                              .padding = padding,
                              .dilation = dilation,
                              .transposed = transposed,
                              .output_padding = output_padding,
                              .groups = groups},
                             wanted);
}

// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
[[maybe_unused]] const auto& registered = register_kernels(
    {
        .key = "small_conv",
        .summary = "Computes a convolution with at most 16 output pixels as one matrix product.",
        .serves = Serves::operators,
        .exactness = Exactness::rounding,
        .guard = "It serves ungrouped 2-D convolutions of finite fp32 values, unless the model is "
                 "traced or torch's flags ask for other arithmetic.",
        // Where it gains, it gains much. Later trials are then shorter, and their gains stand out.
        .order = 35,
        .offer = offer,
    },
    {replace_operator<at::_ops::convolution>(convolution),
     replace_operator<at::_ops::convolution_backward>(convolution_backward)});

}  // namespace
}  // namespace autotrainer::small_conv_technique
