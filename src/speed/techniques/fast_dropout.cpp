// The technique "fast_dropout": torch's `bernoulli_` operator calls our kernel, which draws the
// same masks with vector instructions.

#include <ATen/core/Tensor.h>
#include <ATen/ops/bernoulli_ops.h>

#include "kernels/bernoulli.h"
#include "speed/replace_operator.h"

namespace autotrainer::fast_dropout_technique {
namespace {

Candidates offer(const SearchContext& context) {
  const bool may_drop = context.gpu == nullptr && context.traits.dropout;
  return offer_kernels("fast_dropout", context, may_drop,
                       when(may_drop && !bernoulli_matches_torch(), kOtherMasks));
}

// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
[[maybe_unused]] const auto& registered = register_kernels(
    {
        .key = "fast_dropout",
        .summary = "Draws torch's own dropout masks in blocks, with vector instructions.",
        .serves = Serves::operators,
        .exactness = Exactness::bit_for_bit,
        .guard =
            "A mask whose elements overlap in memory, or have gaps between them, goes to torch.",
        .order = 70,
        .offer = offer,
    },
    {replace_operator<at::_ops::bernoulli__float>(bernoulli_in_blocks)});

}  // namespace
}  // namespace autotrainer::fast_dropout_technique
