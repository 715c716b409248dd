#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

namespace autotrainer {

/// LibTorch's modules have no hooks, as `forward` is an ordinary function. So to learn when a
/// weight is needed, this looks at the arguments of every operator, on any thread, while it lives.
class UseWatch {
 public:
  /// Gets the positions of those tensors that an operator is about to read, itself or through a
  /// view. Its own operators are not watched, and it must not throw.
  using Listener = std::function<void(const std::vector<std::size_t>&)>;

  UseWatch(const std::vector<at::Tensor>& tensors, Listener listener);
  UseWatch(const UseWatch&) = delete;
  UseWatch& operator=(const UseWatch&) = delete;
  ~UseWatch();

 private:
  Listener listener_;
};

}  // namespace autotrainer
