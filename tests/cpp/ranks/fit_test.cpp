// Tests `fit` on several ranks, which share a search, stop together and resume.

#include "../torch/fixtures.h"

using namespace autotrainer;

TEST_CASE_METHOD(Sandbox, "ranks share a search, stop together, and resume", "[ranks]") {
  const auto peers = Group::world().peers();
  FitOptions options{.search = {.trials = 5}, .epochs = 60, .patience = {}};
  Stoppable unbroken(peers.rank);
  const auto expected = fit(unbroken.model(), unbroken.training, unbroken.validation, options);
  std::set<Params> points;
  for (const auto& trial : expected.study.trials) {
    points.insert(trial.params);
  }
  CHECK(points.size() == 5);

  for (const int pass : {5, unbroken.passes - 150}) {
    options.checkpoint = peers.all_gather(cache.path / std::to_string(pass)).front();
    Stoppable first(peers.rank);
    first.signal_at = peers.rank == 1 ? pass : 0;
    CHECK_THROWS_AS(fit(first.model(), first.training, first.validation, options), Preempted);
    Stoppable second(/*seed=*/9);
    const auto resumed = fit(second.model(), second.training, second.validation, options);
    CHECK(resumed.position.scores.size() == 60);
    // Three ranks sum in an order that depends on DDP's buckets, which a restart lays out anew.
    if (peers.size == 2 && pass > 5) {
      CHECK(distance(second.net, unbroken.net) == 0);
    }
  }
  barrier();
}
