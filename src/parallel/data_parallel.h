#pragma once

// Declares distributed data-parallel training (DDP) for LibTorch modules.

#include <cstdint>
#include <memory>

#include "parallel/backward_watch.h"
#include "parallel/parallel.h"
#include "parallel/replica.h"

#pragma GCC visibility push(default)
namespace c10d {
class Reducer;
}  // namespace c10d

namespace autotrainer {

struct DataParallelOptions {
  /// Whether a forward pass may leave some parameters unused.
  bool find_unused_parameters = false;
  std::int64_t bucket_bytes = 25 << 20;
};

/// Trains a module of which every rank holds a whole copy. Gradients are averaged in buckets while
/// `backward` still runs, and buffers follow rank 0's. A forward pass without gradients involves no
/// other rank. In training mode, the gradients of a pass that bypassed `forward` are averaged after
/// it. It follows changes to the parameters, and throws if the ranks' copies drift apart.
class DataParallel final : public Parallel {
 public:
  /// Gives every rank rank 0's weights. The module must have its final device and layout.
  DataParallel(std::shared_ptr<torch::nn::Module> module, Group group,
               const DataParallelOptions& options = {});

  at::Tensor forward(const Pass& pass) override;
  void finish_reduction() override;
  void after_step() override;

 private:
  void make_reducer();
  bool follow_changes();
  void agree_on_buffers();
  bool is_finished() const;
  void require_finished() const;
  void after_backward(bool accumulates);
  void average_without_reducer();
  void after_averaging();
  void reduce_with_zeros();

  DataParallelOptions options_;
  std::vector<at::Tensor> trained_;
  NamedTensors buffers_;
  std::unique_ptr<Replica> replica_;
  std::shared_ptr<c10d::Reducer> reducer_;
  std::unique_ptr<BackwardWatch> watch_;
  bool armed_ = false;  ///< Whether the reducer expects the next backward pass.
  bool unreduced_ = false;
  bool starts_step_ = true;  ///< Whether the next forward pass follows no deferred one.
};

}  // namespace autotrainer
#pragma GCC visibility pop
