// Checks what every kernel assumes of a call: plain tensors, no tracer, and leave to round.

#include "speed/operator_call.h"

#include <ATen/Context.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/TracerMode.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/anomaly_mode.h>

#include <algorithm>
#include <bit>

#include "kernels/fused_node.h"
#include "parallel/use_watch.h"

namespace autotrainer {
namespace {

/// Returns why autograd must see the operators that torch's own is made of, or an empty string.
std::string_view graph_obstacle(c10::ArrayRef<const at::Tensor*> tensors) {
  if (c10::impl::tls_local_dispatch_key_set().included_ != c10::default_included_set) {
    return "a mode or a transform is watching the operators";
  }
  // A checkpoint fails if its second pass saves other tensors than its first.
  if (!at::SavedTensorDefaultHooks::get_tls_state().stack.empty()) {
    return "saved tensors are recomputed or offloaded";
  }
  if (std::ranges::any_of(tensors, [](auto* tensor) { return UseWatch::covers(*tensor); })) {
    return "a sharded weight is gathered only for torch's own operators";
  }
  if (torch::autograd::AnomalyMode::is_enabled()) {
    return "anomaly detection is on";
  }
  const auto has_tangent = [](auto* tensor) { return tensor->_fw_grad(0).defined(); };
  return std::ranges::any_of(tensors, has_tangent) ? "a forward derivative is being taken" : "";
}

}  // namespace

bool OperatorCall::needs_gradient() const {
  return c10::GradMode::is_enabled() && std::ranges::any_of(tensors_, &at::Tensor::requires_grad);
}

std::string_view OperatorCall::obstacle(Exactness exactness) const {
  if (!std::ranges::all_of(tensors_, [](auto* each) { return kernels::is_plain_tensor(*each); })) {
    return "a tensor is not a plain dense one";
  }
  // For some operators the tracer records those that torch's own kernel goes on to call.
  if (at::tracer::impl::is_dispatch_enabled()) {
    return "the model is being traced";
  }
  if (exactness != Exactness::bit_for_bit && at::globalContext().deterministicAlgorithms()) {
    return "deterministic algorithms were asked for, and it rounds differently";
  }
  return level_ == Level::autograd ? graph_obstacle(tensors_) : "";
}

bool OperatorCall::has_bf16() const {
  return std::ranges::any_of(tensors_, [](auto* t) { return t->scalar_type() == at::kBFloat16; });
}

void OperatorCall::add_size_class(std::string& kind) const {
  constexpr std::size_t kMostTensors = 3;  // The others follow from these as a rule.
  constexpr std::string_view kDigits = "0123456789abcdefghijklmnopqrstuvwxyz";
  const auto add = [&](std::size_t digit) { kind += kDigits[std::min(digit, kDigits.size() - 1)]; };
  for (const auto* tensor :
       c10::ArrayRef(tensors_.data(), std::min(kMostTensors, tensors_.size()))) {
    // Each dimension is the length of its size in bits. A star follows those with a stride of 1.
    for (std::int64_t axis = 0; axis < tensor->dim(); ++axis) {
      add(std::bit_width(static_cast<std::uint64_t>(tensor->size(axis))));
      kind += tensor->stride(axis) == 1 ? "*" : "";
    }
    kind += tensor->scalar_type() == at::kFloat ? "" : c10::toString(tensor->scalar_type());
    kind += ' ';
  }
  add((2 * flags_) + (level_ == Level::autograd && needs_gradient() ? 1 : 0));
}

InsideKernel::InsideKernel()
    : keys_(c10::default_included_set,
            c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView) {}

}  // namespace autotrainer
