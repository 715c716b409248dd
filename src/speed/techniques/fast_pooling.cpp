// The technique "fast_pooling": torch's 2-D pooling and upsampling call our kernels.

#include <ATen/core/Tensor.h>
#include <ATen/ops/_adaptive_avg_pool2d_backward_ops.h>
#include <ATen/ops/_adaptive_avg_pool2d_ops.h>
#include <ATen/ops/avg_pool2d_backward_ops.h>
#include <ATen/ops/avg_pool2d_ops.h>
#include <ATen/ops/max_pool2d_with_indices_ops.h>
#include <ATen/ops/upsample_bilinear2d_backward_ops.h>
#include <ATen/ops/upsample_nearest2d_backward_ops.h>

#include "kernels/pooling.h"
#include "speed/replace_operator.h"

namespace autotrainer::fast_pooling_technique {
namespace {

// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
[[maybe_unused]] const auto& registered = register_kernels(
    {
        .key = "fast_pooling",
        .summary =
            "Pools images, and computes the gradients of upsampling, with vector instructions.",
        .serves = Serves::operators,
        .exactness = Exactness::rounding,
        .guard = "Its operands are batches of fp32 images.",
        .order = 37,
        .offer =
            [](const SearchContext& context) {
              return offer_kernels("fast_pooling", context,
                                   context.traits.convolutions || context.traits.image_weights);
            },
    },
    {replace_operator<at::_ops::max_pool2d_with_indices>(kernels::max_pool),
     replace_operator<at::_ops::avg_pool2d>(kernels::average_pool),
     replace_operator<at::_ops::avg_pool2d_backward>(kernels::average_pool_backward),
     replace_operator<at::_ops::_adaptive_avg_pool2d>(kernels::adaptive_pool),
     replace_operator<at::_ops::_adaptive_avg_pool2d_backward>(kernels::adaptive_pool_backward),
     replace_operator<at::_ops::upsample_bilinear2d_backward>(kernels::bilinear_backward),
     replace_operator<at::_ops::upsample_nearest2d_backward>(kernels::nearest_backward)});

}  // namespace
}  // namespace autotrainer::fast_pooling_technique
