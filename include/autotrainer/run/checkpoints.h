#pragma once

// A run's checkpoint files, and the identity by which those of another run are refused.

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "autotrainer/base/log.h"
#include "autotrainer/base/peers.h"
#include "autotrainer/plan/settings.h"
#include "autotrainer/recipe/recipe.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// A description of a run's inputs: lines of text for "model", "metric" and the like.
using Identity = std::map<std::string, std::string>;

/// Returns a line for each part that differs, such as "another model: it has ...". A part that only
/// one of the identities has is not compared.
std::vector<std::string> differences(const Identity& stored, const Identity& now);

/// Throws if the identities differ, and names the first difference.
void require_same(const Identity& stored, const Identity& now, const std::string& file);

/// How far a run has come.
struct Position {
  int epoch = 0;
  std::int64_t step = 0;  ///< Within the epoch.
  std::int64_t steps_per_epoch = 0;
  int ranks = 1;
  double loss_sum = 0;              ///< The sum over this epoch's steps.
  std::vector<double> losses = {};  ///< For each finished epoch, the mean training loss.
  std::vector<double> scores = {};  ///< For each finished epoch, the score that judges it.
  int best_epoch = -1;
  bool finished = false;
};

/// A checkpoint that has been found and verified. Its payload is still to be read.
struct Saved {
  Params params = {};  ///< Empty while the recipe is still being searched for.
  Identity identity = {};
  Position position = {};
  std::filesystem::path file = {};
  std::uint64_t payload_bytes = 0;       ///< The payload is at the start of `file`.
  std::filesystem::path shards = {};     ///< A folder; empty unless the run was sharded.
  std::optional<Settings> choices = {};  ///< The speed settings, if the run has tuned itself.
};

/// A run's checkpoint, and the one before it at `<path>.previous`. All ranks make the same calls.
class Checkpoints {
 public:
  static constexpr std::uint32_t kFormat = 1;

  /// Writes the payload. Only rank 0 calls it.
  using Write = std::function<void(const std::filesystem::path& file)>;
  /// Gathers the state and returns its writer. Every rank calls it, with a folder for FSDP's
  /// shards.
  using Collect = std::function<Write(const std::filesystem::path& shards)>;

  Checkpoints(const std::filesystem::path& path, Identity identity, Peers peers, Log log);

  const std::filesystem::path& path() const { return path_; }

  /// Returns the newest undamaged checkpoint, or no value if there is no file. Throws if both are
  /// damaged, or if it is of another run or a newer format.
  std::optional<Saved> load();

  /// Has each later checkpoint carry the speed settings that `choices` returns, if any.
  void carry(std::function<std::optional<Settings>()> choices) { choices_ = std::move(choices); }

  /// Writes a new checkpoint. After an error or a crash, the earlier ones are as they were.
  void save(const Params& params, const Position& position, const Collect& collect);

 private:
  std::filesystem::path beside(const char* ending) const;
  std::optional<Saved> load_here();
  Saved read(const std::filesystem::path& file);
  void write(const Params& params, const Position& position, const std::optional<Settings>& choices,
             const Write& payload) const;
  void remove_unfinished_save() const;
  void keep_previous() const;
  void remove_other_shards(std::int64_t previous) const;
  std::filesystem::path shards_of(std::int64_t serial) const;

  std::filesystem::path path_;
  Identity identity_;
  Peers peers_;
  Log log_;
  std::function<std::optional<Settings>()> choices_;
  std::int64_t serial_ = 0;
  bool is_whole_ = false;  ///< Whether the file at `path_` is worth keeping.
};

}  // namespace autotrainer
#pragma GCC visibility pop
