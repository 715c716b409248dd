#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "autotrainer/train/autotune.h"

namespace autotrainer {

struct PrepareOptions {
  bool optimize = true;          ///< On a GPU: TF32, cudnn.benchmark, and AMP in `train_step`.
  std::optional<bool> amp = {};  ///< By default, as `optimize`.
  bool auto_bs = false;          ///< On a GPU: grow the batch to fill the memory.
  std::int64_t max_bs = 4096;
  Loss loss = {};         ///< For `autotune` and `auto_bs`. By default, `default_loss`.
  bool autotune = false;  ///< Measure, so that the program's own loop runs faster.
  Budget budget = "fast";
  Cache cache = Cache::use;
  bool fsdp = false;  ///< On several ranks: shard the model instead of copying it.
  bool find_unused_parameters = false;  ///< For DDP, if a forward pass may leave some out.
  bool auto_launch = true;  ///< With several GPUs and no job: rerun the program once for each.
  bool verbose = true;
};

/// Each is used as the one that was given: `auto [model, loader, optimizer] = prepare(...)`.
struct Prepared {
  Model model;
  Loader loader;
  Optimizer optimizer;
};

struct PreparedStep {
  Model model;
  Optimizer optimizer;
};

/// Moves the model to the GPU if there is one, applies fixed rules or measured settings, and says
/// what it did. The recipe is not touched. In a job of several ranks it joins the others,
/// spreads the model over them, and gives the loader this rank's share of each epoch.
Prepared prepare(const Model& model, const Loader& loader, const Optimizer& optimizer,
                 const PrepareOptions& options = {});

/// For a program with a loader of its own; `example` is one of its batches.
PreparedStep prepare(const Model& model, const Batch& example, const Optimizer& optimizer,
                     const PrepareOptions& options = {});

/// The largest size, up to `max_bs`, for which `try_size` did not run out of memory. Its other
/// errors pass through. The model is left as it was.
std::int64_t find_batch_size(const Model& model, const std::function<void(std::int64_t)>& try_size,
                             std::int64_t start = 2, std::int64_t max_bs = 4096);

}  // namespace autotrainer
