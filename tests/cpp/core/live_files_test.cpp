// Tests what a tuned run stores for later ones: its plan and its cache entry.

#include "base/files.h"
#include "catch.h"
#include "simulated_run.h"

using namespace autotrainer;

namespace {

struct StoringRun : SimulatedRun {
  explicit StoringRun(const TempFolder& folder, const char* plan = nullptr) {
    options = {.plan = plan != nullptr ? folder.path / plan : std::filesystem::path(),
               .cache = plan != nullptr ? Cache::off : Cache::use,
               .cache_folder = folder.path};
    factors = {{"fused_optimizer", 0.3}, {"channels_last", 0.6}};
  }
};

}  // namespace

TEST_CASE("a plan applies from the first step, and nothing is measured") {
  const TempFolder folder;
  StoringRun first(folder, "plan.json");
  first.train(1000);
  CHECK(std::filesystem::exists(first.options.plan));  // A kill would not have lost it.
  const auto chosen = first.finish().config;
  const auto text = read_file(first.options.plan);

  StoringRun again(folder, "plan.json");
  again.factors = {{"channels_last", 2}, {"memory_pool", 0.1}};
  CHECK(again.live().orders(again.model).settings.channels_last);
  again.train(1000);
  CHECK(again.finish().config == chosen);
  CHECK(std::ranges::all_of(again.passes, [](auto& each) { return each.second == 0; }));
  CHECK(read_file(first.options.plan) == text);
  CHECK_THAT(again.output, has("nothing was measured"));
}

TEST_CASE("a plan's choice that cannot run is named, and so is a site that it lacks") {
  const TempFolder folder;
  StoringRun first(folder, "plan.json");
  first.train(1000);
  StoringRun again(folder, "plan.json");
  again.space.candidates[2].obstacle = "the model has hooks";
  again.space.hardware = "another";
  again.live().add_site(SiteKind::model, "Critic", "critic", again.space);
  CHECK(again.live().report().config == Settings{.fused_optimizer = true});
  CHECK_THAT(again.output, has("channels_last is ignored: the model has hooks") &&
                               has("no entry for Critic") && has("other hardware"));
}

TEST_CASE("a run that an error ends before it has settled writes no plan") {
  const TempFolder folder;
  const bool is_complete = GENERATE(true, false);
  StoringRun run(folder, "plan.json");
  run.train(3);
  run.finish(is_complete);
  CHECK(std::filesystem::exists(folder.path / "plan.json") == is_complete);
}

TEST_CASE("a file that is no plan is refused by name, and left as it is") {
  const TempFolder folder;
  const std::string text =
      GENERATE("", "{\"format\": 1", "[]", "{}", R"({"format": 2, "hardware": "", "sites": {}})",
               R"({"format": 1, "hardware": "", "sites": {"a": {"choices": [1]}}})");
  write_file(folder.path / "plan.json", text);
  CHECK_THROWS_WITH(StoringRun(folder, "plan.json").start(), has("plan.json") && has("Give the"));
  CHECK(read_file(folder.path / "plan.json") == text);
}

TEST_CASE("a cached winner goes on sooner, once it is checked, and a stale one goes off") {
  const TempFolder folder;
  const auto steps_until_on = [](StoringRun& run) {
    run.model_seconds = 0.2;
    int steps = 0;
    for (; !run.is_on("channels_last"); ++steps) {
      run.step();
    }
    run.train(500);
    run.finish();
    return steps;
  };
  StoringRun cold(folder);
  const int cold_steps = steps_until_on(cold);
  StoringRun warm(folder);
  warm.factors["channels_last"] = 1.2;
  CHECK(steps_until_on(warm) < cold_steps / 3);
  CHECK(warm.used_unchecked.empty());
  CHECK_FALSE(warm.is_on("channels_last"));
}

TEST_CASE("timings that one run leaves undecided count in the next") {
  const TempFolder folder;
  const auto rounds_after_run = [&] {
    StoringRun run(folder);
    run.factors = {};
    run.noise = 0.4;
    run.space.candidates = {offer_of("memory_pool", SiteKind::process, Part::step)};
    run.train(60);
    run.finish();
    const auto entry = read_file(std::filesystem::directory_iterator(folder.path)->path());
    return std::ranges::count(entry.value_or(""), '\n');
  };
  const auto first = rounds_after_run();
  CHECK(rounds_after_run() > first);
}

TEST_CASE("a damaged cache entry is named, and replaced") {
  const TempFolder folder;
  StoringRun first(folder);
  first.train(1000);
  write_file(std::filesystem::directory_iterator(folder.path)->path(), "{\"format\": 9}");
  for (const bool is_damaged : {true, false}) {
    StoringRun run(folder);
    run.train(1000);
    CHECK(run.finish().cached == !is_damaged);
    CHECK(run.is_on("channels_last"));
    CHECK((run.output.find("cannot be used") != std::string::npos) == is_damaged);
  }
}
