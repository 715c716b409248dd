#pragma once

#include <unordered_map>

#include "parallel/parallel.h"

namespace autotrainer {

/// Trains any module with its parameters fully sharded over the ranks. Outside a pass, each
/// parameter is a flat shard, and so are its gradient and optimizer state. During `forward` and
/// `backward`, a few parameters are gathered when an operator first needs them, and dropped when
/// others are needed. Every rank must use the same parameters in the same order.
class Sharded final : public Parallel {
 public:
  /// Shards rank 0's weights and moves the shards to `device`, which need not fit the whole model.
  Sharded(std::shared_ptr<torch::nn::Module> module, Group group, c10::Device device);

  at::Tensor forward(const Pass& pass) override;
  bool is_sharded() const override { return !whole_; }

  /// Makes every parameter whole again, in host memory. The module is then a plain one.
  void unshard();
  /// Shards the parameters with their current values. It involves no other rank.
  void reshard();

  /// These overloads gather or shard a tensor that has a value for each element of `parameter`,
  /// such as optimizer state.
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
