// Tests that the ranks of a tuned run change their optimizers together, in simulated time.

#include <array>

#include "catch.h"
#include "simulated_run.h"

using namespace autotrainer;

namespace {

/// Three ranks that take their steps in turn, and share a store.
struct SimulatedJob {
  SimulatedJob() {
    for (int rank = 0; rank < 3; ++rank) {
      ranks.at(rank).random.seed(rank);
      ranks.at(rank).noise = 0.05;
      ranks.at(rank).factors = {{"fused_optimizer", 0.3}, {"channels_last", 0.6}};
    }
  }

  void start(int rank) {
    // A process numbers its tuned runs, and here all ranks are in one process.
    const auto shared = [](const std::string& key) {
      return key.substr(key.find('/', std::string("autotrainer/live/").size()));
    };
    ranks.at(rank).start(RankStore{.rank = rank,
                                   .size = 3,
                                   .propose =
                                       [=, this](auto& key, auto& value) {
                                         return store.try_emplace(shared(key), value).first->second;
                                       },
                                   .read =
                                       [=, this](auto& key) {
                                         return store.contains(shared(key))
                                                    ? std::optional(store.at(shared(key)))
                                                    : std::nullopt;
                                       },
                                   .patience_seconds = 0});
  }

  /// Steps these ranks, and requires that all of them update alike.
  void train(int steps, std::vector<int> order = {0, 1, 2}) {
    for (int step = 0; step < steps; ++step) {
      std::ranges::shuffle(order, ranks[0].random);
      std::set<bool> updates;
      for (const int number : order) {
        auto& rank = ranks.at(number);
        updates.insert(is_fused(rank));
        rank.step();
      }
      REQUIRE(updates.size() == 1);
    }
  }

  static bool is_fused(SimulatedRun& rank) {
    return rank.live().orders(rank.optimizer.site).settings.fused_optimizer;
  }

  std::array<SimulatedRun, 3> ranks;
  std::map<std::string, std::string> store;
};

}  // namespace

TEST_CASE_METHOD(SimulatedJob, "all ranks follow rank 0, and each checks for itself") {
  ranks[2].factors["fused_optimizer"] = 3;  // By its own timings it would choose otherwise.
  for (const int rank : {0, 1, 2}) {
    start(rank);
  }
  train(20'000);
  for (auto& rank : ranks) {
    CHECK(is_fused(rank));
    CHECK(rank.live().orders(rank.model).settings.channels_last);
    CHECK(rank.used_unchecked.empty());
  }
  CHECK(store.size() < 1000);
}

TEST_CASE_METHOD(SimulatedJob, "a check that fails on one rank keeps the candidate from all") {
  ranks[2].alter = [](auto& settings, auto& result) {
    result.gradients[0].sums[0] += settings.fused_optimizer ? 1 : 0;
  };
  for (const int rank : {0, 1, 2}) {
    start(rank);
  }
  train(500);
  CHECK_FALSE(is_fused(ranks[0]));
  CHECK(ranks[0].is_on("channels_last"));
  CHECK_THAT(ranks[0].output, has("fused_optimizer is off: rank 2: the gradient of weight"));
}

TEST_CASE_METHOD(SimulatedJob, "a rank that is not tuned at all keeps the others' updates stock") {
  start(0);
  start(1);
  train(500, {0, 1});
  CHECK_FALSE(is_fused(ranks[0]));
  CHECK_THAT(ranks[0].live().report().to_text(), has("not every rank could check it"));
}

TEST_CASE_METHOD(SimulatedJob, "ranks that rank 0 leaves behind stay alike, at any step") {
  const int together = GENERATE(range(0, 16));
  for (const int rank : {0, 1, 2}) {
    start(rank);
  }
  train(together);
  train(100, {1, 2});
  ranks[0].train(100);  // It comes to the same steps late.
  CHECK(is_fused(ranks[0]) == is_fused(ranks[1]));
  CHECK_THAT(ranks[0].output, has("no longer step together"));
}

TEST_CASE_METHOD(SimulatedJob, "a plan that only one rank can see holds for all") {
  const TempFolder folder;
  SimulatedRun earlier;
  earlier.options.plan = ranks[1].options.plan = folder.path / "plan.json";
  earlier.factors = {{"fused_optimizer", 0.3}};
  earlier.train(1000);
  const int first = GENERATE(0, 1);
  for (const int rank : {first, 1 - first, 2}) {
    start(rank);
  }
  CHECK(is_fused(ranks[2]) == (first == 1));
  train(100);
}
