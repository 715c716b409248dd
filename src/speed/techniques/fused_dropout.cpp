// The technique "fused_dropout": dropout is one pass and one autograd node.

#include <ATen/core/Tensor.h>
#include <ATen/ops/dropout_ops.h>

#include "kernels/dropout.h"
#include "speed/replace_operator.h"

namespace autotrainer::fused_dropout_technique {
namespace {

// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
[[maybe_unused]] const auto& registered = register_kernels(
    {
        .key = "fused_dropout",
        .summary = "Draws and applies torch's own dropout mask in one pass, and keeps it as bytes.",
        .serves = Serves::operators,
        .exactness = Exactness::bit_for_bit,
        .guard = "Its operand is dense, and in fp32 or bf16.",
        .order = 69,
        .offer =
            [](const SearchContext& context) {
              return offer_kernels("fused_dropout", context, context.traits.dropout);
            },
    },
    {replace_operator<at::_ops::dropout, Level::autograd>(kernels::dropout)});

}  // namespace
}  // namespace autotrainer::fused_dropout_technique
