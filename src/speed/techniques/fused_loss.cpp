// The technique "fused_loss": the gradient of cross-entropy takes one pass over the logits.

#include <ATen/core/Tensor.h>
#include <ATen/ops/cross_entropy_loss_ops.h>

#include "kernels/cross_entropy.h"
#include "speed/replace_operator.h"

namespace autotrainer::fused_loss_technique {
namespace {

// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
[[maybe_unused]] const auto& registered = register_kernels(
    {
        .key = "fused_loss",
        .summary = "Computes the gradient of cross-entropy over many classes in one pass.",
        .serves = Serves::operators,
        .exactness = Exactness::rounding,
        .guard = "The logits are an fp32 matrix, and the targets are classes without weights or "
                 "smoothing.",
        .order = 71,
        .offer =
            [](const SearchContext& context) { return offer_kernels("fused_loss", context, true); },
    },
    {replace_operator<at::_ops::cross_entropy_loss, Level::autograd>(kernels::cross_entropy)});

}  // namespace
}  // namespace autotrainer::fused_loss_technique
