#pragma once

// Declares how the samples of an epoch are split among the ranks.

#include <cstdint>
#include <vector>

#pragma GCC visibility push(default)
namespace autotrainer {

/// One rank's share of an epoch. Ranks take an epoch in rounds of one batch each, so that a round
/// is the batch that one process would draw at `world` times the batch size.
struct DataSplit {
  int rank = 0;
  int world = 1;

  /// Returns this rank's positions among the `count` items of a round: every `world`-th. If a short
  /// round has none for this rank, it repeats another rank's, since every rank must step.
  std::vector<std::int64_t> positions(std::int64_t count) const;
  /// Returns whether this rank repeats another's item in a round of `count`. Evaluation must not
  /// count such a repeat.
  bool repeats(std::int64_t count) const { return count <= rank; }

  /// Returns the number of steps on each rank, where a single process would take `batches`.
  std::int64_t steps(std::int64_t batches, bool drop_last) const;

  bool operator==(const DataSplit&) const = default;
};

/// The name under which programs for release 0.1.0 know this type.
using Shard = DataSplit;

/// Returns the seed of an epoch's order, which is the same on every rank. Neighbouring seeds and
/// epochs give unrelated values.
std::uint64_t epoch_seed(std::uint64_t seed, std::int64_t epoch);

}  // namespace autotrainer
#pragma GCC visibility pop
