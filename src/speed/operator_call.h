#pragma once

// The guards that all kernels share, and the state of torch in which a kernel runs.

#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <optional>
#include <string_view>

#include "plan/technique.h"

namespace autotrainer {

/// What the arguments of one operator call mean for any kernel.
class OperatorCall {
 public:
  template <typename... Args>
  explicit OperatorCall(const Args&... args) {
    (look_at(args), ...);
  }

  /// Returns whether autograd has made a node for this call.
  bool has_node() const;
  /// Returns why no kernel of this exactness may serve the call, or an empty string.
  std::string_view obstacle(Exactness exactness) const;

 private:
  void look_at(const at::Tensor& tensor);
  void look_at(const std::optional<at::Tensor>& tensor) {
    if (tensor) {
      look_at(*tensor);
    }
  }
  template <typename Other>
  void look_at(const Other& /*argument*/) {
    static_assert(!std::is_convertible_v<Other, at::ITensorListRef>, "Lists need a guard first.");
  }

  bool needs_gradient_ = false;
  bool is_plain_ = true;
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
