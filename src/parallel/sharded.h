#pragma once

#include <unordered_map>

#include "parallel/parallel.h"

namespace autotrainer {

/// Full sharding of any module. Outside of a pass, each parameter is a flat part of itself, and so
/// are its gradient and whatever an optimizer keeps for it. During `forward` and `backward`, a few
/// parameters are gathered when an operator first needs them, and dropped when others are needed.
/// Every rank must use the same parameters in the same order.
class Sharded final : public Parallel {
 public:
  /// Cuts up rank 0's weights and moves the parts to `device`, which need not hold them whole.
  Sharded(std::shared_ptr<torch::nn::Module> module, Group group, c10::Device device);

  at::Tensor forward(const Pass& pass) override;
  bool is_sharded() const override { return !whole_; }

  /// Makes every parameter whole again, in host memory. The module is then a plain one.
  void unshard();
  /// Cuts the parameters up as they are now. It involves no other rank.
  void reshard();

  /// The same for a tensor with a value for each element of `parameter`, as an optimizer keeps.
  void unshard(const at::Tensor& parameter, at::Tensor& companion) const;
  void reshard(const at::Tensor& parameter, at::Tensor& companion) const;

 private:
  class Passes;

  c10::Device device_;
  std::unordered_map<const void*, std::vector<std::int64_t>> sizes_;
  std::shared_ptr<Passes> passes_;
  bool whole_ = true;
};

}  // namespace autotrainer
