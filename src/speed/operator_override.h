#pragma once

#include <torch/library.h>

#include <optional>

namespace autotrainer {

/// Registers functions of ours for some of torch's operators while it is enabled. Make it with
/// `new` and keep it, since at exit the dispatcher may be gone.
class OperatorOverride {
 public:
  OperatorOverride(c10::DispatchKey key, void (*add)(torch::Library&)) : key_(key), add_(add) {}

  bool enabled() const { return library_.has_value(); }

  void enable(bool on) {
    if (!on) {
      library_.reset();
    } else if (!library_) {
      add_(library_.emplace(torch::Library::IMPL, "aten", key_, __FILE__, __LINE__));
    }
  }

 private:
  c10::DispatchKey key_;
  void (*add_)(torch::Library&);
  std::optional<torch::Library> library_;
};

}  // namespace autotrainer
