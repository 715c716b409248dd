#pragma once

#include <cstdint>

#include "autotrainer/parallel/parallel.h"

namespace c10d {
class Reducer;
}  // namespace c10d

namespace autotrainer {

struct DataParallelOptions {
  bool find_unused_parameters = false;  ///< For a forward pass that may leave some out.
  std::int64_t bucket_bytes = 25 << 20;
};

/// Every rank holds the whole module. Gradients are averaged in buckets while `backward` still
/// runs, and buffers follow rank 0's. A forward pass without gradients involves no other rank.
class DataParallel final : public Parallel {
 public:
  /// Gives every rank rank 0's weights. The module must have its final device and layout.
  DataParallel(std::shared_ptr<torch::nn::Module> module, Group group,
               const DataParallelOptions& options = {});

  at::Tensor forward(const Pass& pass) override;
  void finish_reduction() override;

 private:
  void require_finished() const;

  std::vector<at::Tensor> trained_;
  std::vector<at::Tensor> buffers_;
  std::vector<at::Tensor> frozen_;
  std::shared_ptr<c10d::Reducer> reducer_;
  bool unreduced_ = false;
};

}  // namespace autotrainer
