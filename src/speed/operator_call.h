#pragma once

// The guards that all kernels share, and the state of torch in which a kernel runs.

#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/SmallVector.h>

#include <optional>
#include <string>
#include <string_view>

#include "plan/technique.h"

namespace autotrainer {

/// Where in torch's dispatcher a kernel sits.
enum class Level : std::uint8_t {
  /// Just above the back ends, where autograd, autocast, functorch and modes have had their turn.
  backend,
  /// In autograd's place, for an operator that torch makes of others. The kernel makes the node.
  autograd,
};

/// What the arguments of one operator call mean for any kernel.
class OperatorCall {
 public:
  template <typename... Args>
  explicit OperatorCall(Level level, const Args&... args) : level_(level) {
    (look_at(args), ...);
  }

  /// Returns whether autograd has made a node for this call.
  bool has_node() const { return level_ == Level::backend && needs_gradient(); }
  bool needs_gradient() const;
  /// Returns why no kernel of this exactness may serve the call, or an empty string.
  std::string_view obstacle(Exactness exactness) const;
  bool has_bf16() const;
  /// Returns whether an argument could be a chance of dropout.
  bool may_draw() const { return may_draw_; }

  /// Appends words that calls share if their flags agree, and their tensors have the same types and
  /// layouts and about the same sizes.
  void add_size_class(std::string& kind) const;

 private:
  void look_at(const at::Tensor& tensor) {
    if (tensor.defined()) {
      tensors_.push_back(&tensor);
    }
  }
  void look_at(const std::optional<at::Tensor>& tensor) {
    if (tensor) {
      look_at(*tensor);
    }
  }
  void look_at(const at::TensorList& tensors) {
    for (const auto& tensor : tensors) {
      look_at(tensor);
    }
  }
  void look_at(const double& number) { may_draw_ = may_draw_ || number > 0; }
  void look_at(const bool& flag) { flags_ = (2 * flags_) + (flag ? 1 : 0); }
  void look_at(const std::array<bool, 3>& flags) {
    for (const bool flag : flags) {
      look_at(flag);
    }
  }
  template <typename Other>
  void look_at(const Other& /*argument*/) {
    static_assert(!std::is_convertible_v<Other, at::ITensorListRef>, "Lists need a guard first.");
  }

  Level level_;
  c10::SmallVector<const at::Tensor*, 8> tensors_;
  unsigned flags_ = 0;
  bool may_draw_ = false;
};

/// Makes the operators that a kernel calls part of that kernel, while it lives. Autocast, autograd
/// and the profiler have seen the replaced operator already, and must not see these as well.
class InsideKernel {
 public:
  InsideKernel();

 private:
  c10::impl::ForceDispatchKeyGuard keys_;
  at::DisableRecordFunctionGuard unrecorded_;
};

}  // namespace autotrainer
