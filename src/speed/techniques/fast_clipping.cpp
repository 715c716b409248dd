// The technique "fast_clipping": the two passes of clipping gradients by their norm call our
// kernels.

#include <ATen/core/Tensor.h>
#include <ATen/ops/linalg_vector_norm_ops.h>
#include <ATen/ops/mul_ops.h>

#include "kernels/clipping.h"
#include "speed/replace_operator.h"

namespace autotrainer::fast_clipping_technique {
namespace {

// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
[[maybe_unused]] const auto& registered = register_kernels(
    {
        .key = "fast_clipping",
        .summary = "Takes a gradient's norm on all threads, and does not scale it by 1.",
        .serves = Serves::operators,
        .exactness = Exactness::rounding,
        .guard = "Its operands are dense, finite fp32 values.",
        .order = 72,
        .offer =
            [](const SearchContext& context) {
              return offer_kernels("fast_clipping", context, true);
            },
    },
    {replace_operator<at::_ops::linalg_vector_norm>(kernels::whole_norm),
     replace_operator<at::_ops::mul__Tensor>(kernels::multiply_by_one)});

}  // namespace
}  // namespace autotrainer::fast_clipping_technique
