#pragma once

// Where a run keeps its files, and which of them it resumes from.

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "autotrainer/base/environment.h"
#include "autotrainer/plan/config.h"
#include "autotrainer/run/checkpoints.h"
#include "run/run_lock.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// A file or folder of a run, with the name by which messages call it. An empty path names none.
struct NamedPath {
  std::string name;
  std::filesystem::path path;
};

/// Throws if an output is, or lies within, another output or an input, however their paths are
/// spelled. On rank 0 it also throws for an output that cannot be written.
void check_outputs(const std::vector<NamedPath>& outputs, const std::vector<NamedPath>& inputs,
                   int rank);

/// Returns the checkpoint with the files that are kept beside it, or nothing for an empty path.
std::vector<NamedPath> files_of_checkpoint(const std::filesystem::path& checkpoint);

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
  /// else the one at resume_from. Throws if either is of another run, or if another job is
  /// writing to save_path.
  RunFiles(const TrainConfig& config, Identity identity, const Peers& peers, const Log& log);

  const std::optional<Saved>& saved() const { return saved_; }
  Checkpoints* checkpoints() { return checkpoints_ ? &*checkpoints_ : nullptr; }
  /// Returns the checkpoint's path, which is empty without a save_path.
  std::filesystem::path checkpoint() const { return checkpoints_ ? checkpoints_->path() : ""; }
  std::filesystem::path weights() const;
  /// Returns the checkpoint at resume_from, if that is another run's; else an empty path.
  const std::filesystem::path& start() const { return start_; }

 private:
  std::optional<RunLock> lock_;
  std::filesystem::path start_;
  std::optional<Checkpoints> checkpoints_;
  std::optional<Saved> saved_;
};

}  // namespace autotrainer
#pragma GCC visibility pop
