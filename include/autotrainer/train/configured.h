#pragma once

// Trains a C++ model as a config file says.

#include <cstdint>
#include <optional>

#include "autotrainer/data/loader.h"
#include "autotrainer/plan/config.h"
#include "autotrainer/run/checkpoints.h"
#include "autotrainer/train/loss.h"
#include "autotrainer/train/model.h"
#include "autotrainer/train/optimizer.h"

#pragma GCC visibility push(default)
namespace autotrainer {

struct TrainOptions {
  Loss loss = {};  ///< By default, inferred from the targets and the outputs.
  std::optional<Loader> validation = {};
  std::uint64_t seed = 0;
  bool verbose = true;
};

/// Trains the model as a config says, with the program's optimizer at its own rate, and returns
/// each epoch's losses. With a save_path, SIGUSR1, SIGUSR2 and SIGTERM save the run and throw
/// Preempted, and the same call then resumes it. Under fsdp the module is left sharded, and its
/// whole weights are in the file that is saved.
Position train(const Model& model, const Loader& training, const Optimizer& optimizer,
               const TrainConfig& config, const TrainOptions& options = {});

}  // namespace autotrainer
#pragma GCC visibility pop
