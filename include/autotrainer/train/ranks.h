#pragma once

// What a training program does differently on several ranks. On one, each does the plain thing.

#include <filesystem>
#include <optional>

#include "autotrainer/parallel/group.h"
#include "autotrainer/train/model.h"
#include "autotrainer/train/optimizer.h"

namespace autotrainer {

/// While it lives, the gradients of new forward passes are not averaged by DDP. The next backward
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

/// While it lives, a sharded model and its optimizer's state are whole and in host memory, for
/// torch::save and torch::load. What they hold at its end is cut up again. All ranks must make it.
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

/// Whole parameters and buffers, by name. If the model is sharded, all ranks must call it.
NamedTensors state_dict(const Model& model);

/// Has rank 0 write a file that torch::load reads into the plain module, whole or not at all.
/// If the model is sharded, all ranks must call it.
void save0(const Model& model, const std::filesystem::path& path);

}  // namespace autotrainer
