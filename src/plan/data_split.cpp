// Computes which samples each rank takes, how many steps an epoch has, and each epoch's seed.

#include "autotrainer/plan/data_split.h"

#include "base/format.h"
#include "base/text.h"

namespace autotrainer {

std::vector<std::int64_t> DataSplit::positions(std::int64_t count) const {
  if (count > 0 && repeats(count)) {
    return {rank % count};
  }
  std::vector<std::int64_t> own;
  for (std::int64_t position = rank; position < count; position += world) {
    own.push_back(position);
  }
  return own;
}

std::int64_t DataSplit::steps(std::int64_t batches, bool drop_last) const {
  return (batches + (drop_last ? 0 : world - 1)) / world;
}

std::uint64_t epoch_seed(std::uint64_t seed, std::int64_t epoch) {
  constexpr int kHexadecimal = 16;
  return std::stoull(digest(fmt::format("{} {}", epoch, seed)), nullptr, kHexadecimal);
}

}  // namespace autotrainer
