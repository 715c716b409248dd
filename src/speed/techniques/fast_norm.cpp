// The technique "fast_norm": torch's batch, group, layer and RMS norm call our kernels.

#include <ATen/core/Tensor.h>
#include <ATen/ops/native_batch_norm_backward_ops.h>
#include <ATen/ops/native_batch_norm_ops.h>
#include <ATen/ops/native_group_norm_backward_ops.h>
#include <ATen/ops/native_group_norm_ops.h>
#include <ATen/ops/native_layer_norm_backward_ops.h>
#include <ATen/ops/native_layer_norm_ops.h>
#include <ATen/ops/rms_norm_ops.h>

#include "kernels/norms.h"
#include "speed/replace_operator.h"

namespace autotrainer::fast_norm_technique {
namespace {

// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
[[maybe_unused]] const auto& registered = register_kernels(
    {
        .key = "fast_norm",
        .summary = "Computes batch, group, layer and RMS norm with fewer passes over memory.",
        .serves = Serves::operators,
        .exactness = Exactness::rounding,
        .guard = "Its operands are dense, finite fp32 values, and batch norm is in training mode.",
        .order = 36,
        .offer =
            [](const SearchContext& context) { return offer_kernels("fast_norm", context, true); },
    },
    {replace_operator<at::_ops::native_batch_norm>(kernels::batch_norm),
     replace_operator<at::_ops::native_batch_norm_backward>(kernels::batch_norm_backward),
     replace_operator<at::_ops::native_group_norm>(kernels::group_norm),
     replace_operator<at::_ops::native_group_norm_backward>(kernels::group_norm_backward),
     replace_operator<at::_ops::native_layer_norm>(kernels::layer_norm),
     replace_operator<at::_ops::native_layer_norm_backward>(kernels::layer_norm_backward),
     replace_operator<at::_ops::rms_norm, Level::autograd>(kernels::rms_norm)});

}  // namespace
}  // namespace autotrainer::fast_norm_technique
