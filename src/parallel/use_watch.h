#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

namespace autotrainer {

/// Reports when an operator is about to read one of the given tensors. While it lives, it checks
/// the arguments of every operator on any thread. That is how sharding learns when a weight is
/// needed, since LibTorch's modules have no hooks: `forward` is an ordinary function.
class UseWatch {
 public:
  /// A callback that gets the positions of the tensors that an operator is about to read, directly
  /// or through a view, and whether it changes one in place. Its own operators are not watched, and
  /// it must not throw.
  using Listener = std::function<void(const std::vector<std::size_t>&, bool)>;

  UseWatch(const std::vector<at::Tensor>& tensors, Listener listener);
  UseWatch(const UseWatch&) = delete;
  UseWatch& operator=(const UseWatch&) = delete;
  ~UseWatch();

  /// Returns whether any watch covers the memory of a tensor that has some.
  static bool covers(const at::Tensor& tensor);

 private:
  Listener listener_;
};

}  // namespace autotrainer
