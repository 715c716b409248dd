// The technique "fast_matmul": torch's matrix products call our kernel. It gains most where torch's
// BLAS does not use the processor's widest instructions.

#include <ATen/core/Tensor.h>
#include <ATen/ops/addmm_ops.h>
#include <ATen/ops/bmm_ops.h>
#include <ATen/ops/mm_ops.h>

#include "device/tf32.h"
#include "kernels/matmul.h"
#include "speed/replace_operator.h"

namespace autotrainer::fast_matmul_technique {
namespace {

template <auto kKernel, typename... Args>
Attempt<at::Tensor> in_full_precision(Args... args) {
  return cpu_may_shorten_fp32() ? Declined{kShortenedFp32} : kKernel(args...);
}

// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
[[maybe_unused]] const auto& registered = register_kernels(
    {
        .key = "fast_matmul",
        .summary = "Multiplies fp32 matrices, as in linear layers, with our own vector code.",
        .serves = Serves::operators,
        .exactness = Exactness::rounding,
        .guard = "Its operands are in fp32, and torch's flags ask for no other arithmetic.",
        .order = 33,
        .offer =
            [](const SearchContext& context) {
              return offer_kernels("fast_matmul", context, true,
                                   cpu_may_shorten_fp32() ? kShortenedFp32 : "");
            },
    },
    {replace_operator<at::_ops::mm>(in_full_precision<kernels::mm>),
     replace_operator<at::_ops::addmm>(in_full_precision<kernels::addmm>),
     replace_operator<at::_ops::bmm>(in_full_precision<kernels::bmm>)});

}  // namespace
}  // namespace autotrainer::fast_matmul_technique
