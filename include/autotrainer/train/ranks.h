#pragma once

// Declares what a training program does differently on several ranks: deferring gradient averaging,
// and gathering and saving state. Each also works in a single process.

#include <filesystem>
#include <optional>

#include "autotrainer/parallel/group.h"
#include "autotrainer/train/model.h"
#include "autotrainer/train/optimizer.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// Stops DDP from averaging the gradients of new forward passes while it lives. The next backward
/// pass outside it, or else the optimizer's step, averages their sum.
class NoSync {
 public:
  explicit NoSync(const Model& model);
  NoSync(const NoSync&) = delete;
  NoSync& operator=(const NoSync&) = delete;
  ~NoSync();

 private:
  std::shared_ptr<Parallel> parallel_;
  bool was_deferred_;
};

/// Makes a sharded model and its optimizer's state whole, in host memory, while it lives. Use it
/// around torch::save and torch::load. The destructor shards what they then hold. All ranks must
/// construct it.
class GatheredState {
 public:
  explicit GatheredState(const Model& model, std::optional<Optimizer> optimizer = {});
  GatheredState(const GatheredState&) = delete;
  GatheredState& operator=(const GatheredState&) = delete;
  ~GatheredState();

 private:
  std::shared_ptr<class Sharded> sharded_;
  std::optional<Optimizer> optimizer_;
};

/// Returns the whole parameters and buffers, by name. If the model is sharded, all ranks must call
/// it.
NamedTensors state_dict(const Model& model);

/// Has rank 0 atomically write a file that torch::load reads into the plain module. If the model is
/// sharded, all ranks must call it.
void save0(const Model& model, const std::filesystem::path& path);

}  // namespace autotrainer
#pragma GCC visibility pop
