// The techniques "small_conv" and "fast_conv": torch's convolution operators call our kernels.

#include <ATen/Context.h>
#include <ATen/ops/convolution_backward_ops.h>
#include <ATen/ops/convolution_ops.h>

#include "device/tf32.h"
#include "kernels/convolution.h"
#include "speed/replace_operator.h"

namespace autotrainer::convolution_techniques {
namespace {

using at::IntArrayRef;
using at::Tensor;
using kernels::ConvKind;
using kernels::given;
using kernels::Index;
using kernels::OptionalTensor;

/// Returns why torch's flags ask for other arithmetic than the kernels have, or an empty string.
std::string_view flag_obstacle() {
  if (!at::globalContext().userEnabledMkldnn() && at::hasMKLDNN()) {
    return "oneDNN is switched off, which asks for torch's own convolution";
  }
  return cpu_may_shorten_fp32() ? kShortenedFp32 : "";
}

template <ConvKind kKind>
Attempt<Tensor> convolution(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                            IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation,
                            bool transposed, IntArrayRef output_padding, Index groups) {
  if (const auto reason = flag_obstacle(); !reason.empty()) {
    return Declined{reason};
  }
  return kernels::convolution(kKind, input, weight, given(bias),
                              {.stride = stride,
                               .padding = padding,
                               .dilation = dilation,
                               .transposed = transposed,
                               .output_padding = output_padding,
                               .groups = groups});
}

template <ConvKind kKind>
Attempt<kernels::Gradients> convolution_backward(const Tensor& grad_output, const Tensor& input,
                                                 const Tensor& weight,
                                                 at::OptionalIntArrayRef /*bias_sizes*/,
                                                 IntArrayRef stride, IntArrayRef padding,
                                                 IntArrayRef dilation, bool transposed,
                                                 IntArrayRef output_padding, Index groups,
                                                 std::array<bool, 3> wanted) {
  if (const auto reason = flag_obstacle(); !reason.empty()) {
    return Declined{reason};
  }
  return kernels::convolution_backward(kKind, grad_output, input, weight,
                                       {.stride = stride,
                                        .padding = padding,
                                        .dilation = dilation,
                                        .transposed = transposed,
                                        .output_padding = output_padding,
                                        .groups = groups},
                                       wanted);
}

template <ConvKind kKind>
std::vector<Replacement> replacements() {
  return {replace_operator<at::_ops::convolution>(convolution<kKind>),
          replace_operator<at::_ops::convolution_backward>(convolution_backward<kKind>)};
}

constexpr auto kGuard =
    "Its operands are finite fp32 values in one clear layout, and neither a trace nor torch's "
    "flags ask for other arithmetic.";

// Where these gain, they gain much. Later trials are then shorter, and their gains stand out.
// NOLINTBEGIN(bugprone-throwing-static-initialization)
[[maybe_unused]] const auto& small_conv = register_kernels(
    {
        .key = "small_conv",
        .summary = "Computes a convolution with at most 16 output pixels without the taps that see "
                   "only padding.",
        .serves = Serves::operators,
        .exactness = Exactness::rounding,
        .guard = kGuard,
        .order = 35,
        .offer =
            [](const SearchContext& context) {
              return offer_kernels("small_conv", context, context.traits.image_weights,
                                   flag_obstacle());
            },
    },
    replacements<ConvKind::small>());

[[maybe_unused]] const auto& fast_conv = register_kernels(
    {
        .key = "fast_conv",
        .summary =
            "Computes the other 1-D and 2-D convolutions, transposed and depthwise ones too.",
        .serves = Serves::operators,
        .exactness = Exactness::rounding,
        .guard = kGuard,
        .order = 34,
        .offer =
            [](const SearchContext& context) {
              return offer_kernels("fast_conv", context,
                                   context.traits.convolutions || context.traits.image_weights,
                                   flag_obstacle());
            },
    },
    replacements<ConvKind::other>());
// NOLINTEND(bugprone-throwing-static-initialization)

}  // namespace
}  // namespace autotrainer::convolution_techniques
