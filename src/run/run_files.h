#pragma once

// Where a run keeps its files, and which of them it resumes from.

#include <filesystem>
#include <optional>

#include "autotrainer/base/environment.h"
#include "autotrainer/plan/config.h"
#include "autotrainer/run/epoch_loop.h"

namespace autotrainer {

/// With `~` expanded, and if it is relative, under AUTOTRAINER_CHECKPOINT_DIR where that is set.
std::filesystem::path checkpoint_path(const std::filesystem::path& given,
                                      const Environment& environment = Environment::current());

/// `given`; else beside the weights, or the checkpoint. Empty if they all are.
std::filesystem::path card_path(const std::filesystem::path& given,
                                const std::filesystem::path& weights,
                                const std::filesystem::path& checkpoint);

/// With the save_path that AUTOTRAINER_CHECKPOINT_DIR implies, if it has none.
TrainConfig with_default_save_path(TrainConfig config,
                                   const Environment& environment = Environment::current());

/// For a rerun or a probe, which must neither resume the run nor write over it.
TrainConfig without_files(TrainConfig config);

/// The checkpoints of a run from a config. All ranks make it.
class RunFiles {
 public:
  /// Finds what to resume from: the checkpoint at save_path, so that a requeued job goes on, and
  /// else the one at resume_from. Throws if either is of another run.
  RunFiles(TrainConfig config, Identity identity, const Peers& peers, const Log& log);

  const std::optional<Saved>& saved() const { return saved_; }
  Checkpoints* checkpoints() { return checkpoints_ ? &*checkpoints_ : nullptr; }
  /// Empty without a save_path.
  std::filesystem::path checkpoint() const { return checkpoints_ ? checkpoints_->path() : ""; }
  std::filesystem::path weights() const;

  /// For an epoch of so many batches on each rank.
  LoopOptions loop(std::int64_t batches, double lr);

 private:
  TrainConfig config_;
  std::optional<Checkpoints> checkpoints_;
  std::optional<Saved> saved_;
};

}  // namespace autotrainer
