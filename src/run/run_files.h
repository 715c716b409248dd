#pragma once

// Where a run keeps its files, and which of them it resumes from.

#include <filesystem>
#include <optional>

#include "autotrainer/base/environment.h"
#include "autotrainer/plan/config.h"
#include "autotrainer/run/checkpoints.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// Throws on rank 0 unless a file can be written at `path`. An empty path is accepted.
void require_writable(const std::filesystem::path& path, int rank);

/// Returns whether both paths lead to one file, which need not exist. False if either is empty.
bool is_same_path(const std::filesystem::path& first, const std::filesystem::path& second);

/// Returns `given` with `~` expanded. A relative path goes under AUTOTRAINER_CHECKPOINT_DIR, where
/// that is set.
std::filesystem::path checkpoint_path(const std::filesystem::path& given,
                                      const Environment& environment = Environment::current());

/// Returns false if only rank 0 may write checkpoints, as to a bucket that each node caches.
bool is_checkpoint_folder_shared(const Environment& environment = Environment::current());

/// Returns the search's journal that goes with a checkpoint; an empty path if there is none.
std::filesystem::path journal_path(const std::filesystem::path& checkpoint);

/// Returns the card's path: `given`, or else one beside the weights, or else beside the checkpoint.
/// It is empty if all three are.
std::filesystem::path card_path(const std::filesystem::path& given,
                                const std::filesystem::path& weights,
                                const std::filesystem::path& checkpoint);

/// Returns the config with the save_path that AUTOTRAINER_CHECKPOINT_DIR implies, if it has none.
TrainConfig with_default_save_path(TrainConfig config,
                                   const Environment& environment = Environment::current());

/// Returns the config without its checkpoint keys, for a replay or a forecast. Those must neither
/// resume the run nor write over it.
TrainConfig without_files(TrainConfig config);

/// The checkpoints of a run from a config. All ranks make it.
class RunFiles {
 public:
  /// Finds what to resume from: the checkpoint at save_path, so that a requeued job goes on, and
  /// else the one at resume_from. Throws if either is of another run.
  RunFiles(const TrainConfig& config, Identity identity, const Peers& peers, const Log& log);

  const std::optional<Saved>& saved() const { return saved_; }
  Checkpoints* checkpoints() { return checkpoints_ ? &*checkpoints_ : nullptr; }
  /// Returns the checkpoint's path, which is empty without a save_path.
  std::filesystem::path checkpoint() const { return checkpoints_ ? checkpoints_->path() : ""; }
  std::filesystem::path weights() const;

 private:
  std::optional<Checkpoints> checkpoints_;
  std::optional<Saved> saved_;
};

}  // namespace autotrainer
#pragma GCC visibility pop
