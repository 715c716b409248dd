// Tests how a C++ loader's data is split into one share for each rank.

#include <random>
#include <set>

#include "fixtures.h"

using namespace autotrainer;

namespace {

std::vector<Indices> epoch_of(const TensorLoader& loader) {
  std::vector<Indices> batches;
  for (auto& batch : loader) {
    const auto* rows = batch.data.const_data_ptr<std::int64_t>();
    batches.emplace_back(rows, rows + batch.data.numel());
  }
  return batches;
}

}  // namespace

TEST_CASE("for any length, world and batch size, shards have equal steps and share the samples") {
  std::mt19937 random(GENERATE(range(0, 200)));
  const auto up_to = [&](int most) { return std::uniform_int_distribution(1, most)(random); };
  const int rows = up_to(150);
  const int world = up_to(9);
  LoaderOptions options{.batch_size = up_to(20), .shuffle = true, .drop_last = up_to(2) == 1};
  const auto joined = options.batch_size * world;
  std::multiset<std::int64_t> seen;
  for (int rank = 0; rank < world; ++rank) {
    options.shard = {.rank = rank, .world = world};
    const TensorLoader loader(torch::arange(rows), {}, options);
    const auto batches = epoch_of(loader);
    REQUIRE(std::ssize(batches) == loader.size());
    REQUIRE(loader.size() == (rows + (options.drop_last ? 0 : joined - 1)) / joined);
    for (const auto& batch : batches) {
      seen.insert(batch.begin(), batch.end());
    }
  }
  const auto tail = rows % joined;
  const auto distinct = options.drop_last ? rows - tail : rows;
  const auto repeats = options.drop_last || tail == 0 ? 0 : std::max<std::int64_t>(0, world - tail);
  CHECK(std::ssize(std::set(seen.begin(), seen.end())) == distinct);
  CHECK(std::ssize(seen) == distinct + repeats);
}

TEST_CASE("a shard's epochs differ by themselves, and set_epoch wins") {
  const TensorLoader loader(torch::arange(50), {},
                            {.batch_size = 5, .shuffle = true, .shard = {.rank = 1, .world = 2}});
  const auto first = epoch_of(loader);
  const auto second = epoch_of(loader);
  CHECK(first != second);
  loader.set_epoch(1);
  CHECK(epoch_of(loader) == second);
}
