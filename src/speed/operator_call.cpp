// Checks what every kernel assumes of a call: plain tensors, no tracer, and leave to round.

#include "speed/operator_call.h"

#include <ATen/Context.h>
#include <ATen/TracerMode.h>
#include <c10/core/GradMode.h>

namespace autotrainer {
namespace {

/// Returns whether a CPU tensor is just its memory, sizes and strides. Any other layout, a lazy
/// negation or conjugation, a zero tensor, names or a subclass would each add a dispatch key.
bool is_plain_tensor(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kPlain({c10::DispatchKey::CPU, c10::DispatchKey::AutogradCPU,
                                        c10::DispatchKey::ADInplaceOrView,
                                        c10::DispatchKey::AutocastCPU});
  return (tensor.key_set() | kPlain) == kPlain && tensor.has_storage() &&
         (tensor.numel() == 0 || tensor.storage().data() != nullptr);
}

}  // namespace

void OperatorCall::look_at(const at::Tensor& tensor) {
  if (tensor.defined()) {
    needs_gradient_ = needs_gradient_ || tensor.requires_grad();
    is_plain_ = is_plain_ && is_plain_tensor(tensor);
  }
}

bool OperatorCall::has_node() const { return needs_gradient_ && c10::GradMode::is_enabled(); }

std::string_view OperatorCall::obstacle(Exactness exactness) const {
  if (!is_plain_) {
    return "a tensor is not a plain dense one";
  }
  // For some operators the tracer records those that torch's own kernel goes on to call.
  if (at::tracer::impl::is_dispatch_enabled()) {
    return "the model is being traced";
  }
  if (exactness != Exactness::bit_for_bit && at::globalContext().deterministicAlgorithms()) {
    return "deterministic algorithms were asked for, and it rounds differently";
  }
  return {};
}

InsideKernel::InsideKernel()
    : keys_(c10::default_included_set,
            c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView) {}

}  // namespace autotrainer
