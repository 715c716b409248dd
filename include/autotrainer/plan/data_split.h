#pragma once

#include <cstdint>
#include <vector>

namespace autotrainer {

/// One rank's part of an epoch. Ranks take an epoch in rounds of one batch each, so that a round is
/// the batch that one process would draw at `world` times the batch size.
struct DataSplit {
  int rank = 0;
  int world = 1;

  /// This rank's positions among the `count` items of a round: every `world`-th. Where a short
  /// round has none for it, it repeats another rank's, since every rank must step.
  std::vector<std::int64_t> positions(std::int64_t count) const;
  /// Whether that is such a repeat, which evaluation must not count.
  bool repeats(std::int64_t count) const { return count <= rank; }

  /// The steps of every rank, where one process would take `batches`.
  std::int64_t steps(std::int64_t batches, bool drop_last) const;

  bool operator==(const DataSplit&) const = default;
};

/// The name under which programs for release 0.1.0 know this type.
using Shard = DataSplit;

/// Seeds an epoch's order on every rank. Neighbouring seeds and epochs give unrelated values.
std::uint64_t epoch_seed(std::uint64_t seed, std::int64_t epoch);

}  // namespace autotrainer
