// The technique "fused_attention": scaled dot-product attention calls our kernel, with dropout too.

#include <ATen/core/Tensor.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward_ops.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_ops.h>
#include <ATen/ops/scaled_dot_product_attention_ops.h>

#include "kernels/attentions.h"
#include "speed/replace_operator.h"

namespace autotrainer::fused_attention_technique {
namespace {

// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
[[maybe_unused]] const auto& registered = register_kernels(
    {
        .key = "fused_attention",
        .summary =
            "Computes attention in one kernel, also with masks and with torch's own dropout.",
        .serves = Serves::operators,
        .exactness = Exactness::rounding,
        .guard = "Its operands are finite, and have as many heads of keys as of queries.",
        .order = 32,
        .offer =
            [](const SearchContext& context) {
              return offer_kernels("fused_attention", context, true);
            },
    },
    {replace_operator<at::_ops::scaled_dot_product_attention, Level::autograd>(
         kernels::attention_with_dropout),
     replace_operator<at::_ops::_scaled_dot_product_flash_attention_for_cpu>(
         kernels::flash_attention),
     replace_operator<at::_ops::_scaled_dot_product_flash_attention_for_cpu_backward>(
         kernels::flash_attention_backward)});

}  // namespace
}  // namespace autotrainer::fused_attention_technique
