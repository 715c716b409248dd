// Tests the search for the fastest step, on a simulated step with noise, drift and faults.

#include <csignal>
#include <limits>
#include <set>

#include "autotrainer/search/batch_search.h"
#include "catch.h"
#include "simulation.h"
#include "system/interrupt.h"

using namespace autotrainer;

namespace {

/// Fusing halves the step, and the pool takes off another fifth.
double both_help(const Settings& settings) {
  return 0.01 * (settings.fused_optimizer ? 0.5 : 1) * (settings.memory_pool ? 0.8 : 1);
}

}  // namespace

TEST_CASE_METHOD(Simulation, "gains add up, and the report prices the search") {
  seconds = both_help;
  const auto report = search();
  CHECK(report.trials.front().status == Status::baseline);
  CHECK(report.trials.at(report.winner).label == "fused optimizer + memory pool");
  CHECK(report.speedup() == Approx(2.5));
  CHECK(report.break_even_steps().value_or(0) == Approx(now / 0.006).margin(1));
  CHECK_THAT(report.to_text(), has("* fused optimizer + memory pool  faster") &&
                                   has("4.000   2.50x") && has("break-even after"));
  CHECK(Report::from_json(report.to_json()).to_text() == report.to_text());
  CHECK(open_trials == 0);
}

TEST_CASE_METHOD(Simulation, "a gain must pass 3%") {
  const double gain = GENERATE(1.029, 1.035);
  seconds = [&](auto& settings) { return settings.fused_optimizer ? 0.01 / gain : 0.01; };
  CHECK(search().config.fused_optimizer == (gain > 1.03));
}

TEST_CASE("when all candidates are the same up to noise, the baseline wins 19 times in 20") {
  const double noise = GENERATE(0.01, 0.05, 0.15, 0.4);
  const double step = GENERATE(0.002, 1.0);
  int baseline_wins = 0;
  for (int seed = 0; seed < 400; ++seed) {
    Simulation simulation;
    simulation.offer("channels_last", &Settings::channels_last);
    simulation.offer("small conv", &Settings::small_conv);
    simulation.offer("TF32", &Settings::tf32);
    simulation.offer("cudnn.benchmark", &Settings::cudnn_benchmark);
    simulation.seconds = [&](auto&) { return step; };
    simulation.noise = noise;
    simulation.random.seed(seed);
    baseline_wins += simulation.search().winner == 0 ? 1 : 0;
  }
  CAPTURE(noise, step);
  CHECK(baseline_wins >= 380);
}

TEST_CASE("a gain of 25% is found through 8% of noise, on a machine that keeps slowing") {
  int found = 0;
  for (int seed = 0; seed < 200; ++seed) {
    Simulation simulation;
    simulation.seconds = [&](auto& s) {
      return (s.memory_pool ? 0.008 : 0.01) * (1 + (simulation.now / 5));
    };
    simulation.noise = 0.08;
    simulation.random.seed(seed);
    found += simulation.search().config.memory_pool ? 1 : 0;
  }
  CHECK(found >= 190);
}

TEST_CASE("a gain that a burst of noise hides is found once the burst is over") {
  int found = 0;
  for (int seed = 0; seed < 200; ++seed) {
    Simulation simulation;
    simulation.seconds = [&](auto& settings) {
      simulation.noise = simulation.now < 4 ? 0.25 : 0.03;
      return settings.fused_optimizer ? 0.0085 : 0.01;
    };
    simulation.random.seed(seed);
    found += simulation.search().config.fused_optimizer ? 1 : 0;
  }
  CHECK(found >= 185);
}

TEST_CASE_METHOD(Simulation, "a candidate that leads only in its first rounds gives way") {
  seconds = [&](auto& settings) { return settings.fused_optimizer && now < 0.6 ? 0.005 : 0.01; };
  const auto report = search();
  CHECK(report.trials[1].status == Status::not_faster);
  CHECK(report.winner == 0);
  CHECK_THAT(report.to_text(), has("no break-even"));
}

TEST_CASE_METHOD(Simulation, "a faulty candidate is listed and cannot win, however fast") {
  using Fault = std::function<void(Fingerprint&)>;
  using Row = std::tuple<Fault, Status, std::string>;
  const std::vector<Row> rows = {
      {[](auto& f) { f.loss = std::nan(""); }, Status::non_finite, "NaN"},
      {[](auto& f) { f.gradients[0].sums[0] = HUGE_VAL; }, Status::non_finite, "infinite"},
      {[](auto& f) { f.loss = 2.01; }, Status::mismatch, "the loss differs"},
      {[](auto& f) { f.gradients[0].sums = {4, 3}; }, Status::mismatch, "gradient of weight"},
      {[](auto& f) { f.gradients[1].sums.clear(); }, Status::mismatch, "gradient of bias"},
      {[](auto&) { throw std::bad_alloc(); }, Status::out_of_memory, "bad_alloc"},
      {[](auto&) { throw std::runtime_error("no compiler\ntrace"); }, Status::failed,
       "no compiler"}};
  seconds = both_help;
  for (const auto& row : rows) {
    alter = [&](auto& settings, auto&, auto& result) {
      if (settings.fused_optimizer) {
        std::get<Fault>(row)(result);
      }
    };
    const auto report = search();
    CHECK(report.trials[1].status == std::get<Status>(row));
    CHECK_THAT(report.trials[1].reason, has(std::get<std::string>(row)));
    CHECK(report.config == Settings{.memory_pool = true});
    CHECK(open_trials == 0);
  }
}

TEST_CASE_METHOD(Simulation, "the tolerance follows the precision and the model's sensitivity") {
  seconds = [](auto& settings) { return settings.tf32 || settings.memory_pool ? 0.005 : 0.01; };
  const auto wins = [&](bool Settings::* flag, double error, double sensitivity) {
    space.candidates.clear();
    offer("candidate", flag);
    alter = [&](auto& settings, auto& probe, auto& result) {
      result.gradients[1].sums[0] +=
          (settings.*flag ? error : 0) + (probe.weight_noise > 0 ? sensitivity : 0);
    };
    return search().winner != 0;
  };
  CHECK_FALSE(wins(&Settings::memory_pool, 0.02, 0));
  CHECK(wins(&Settings::tf32, 0.02, 0));
  CHECK(wins(&Settings::memory_pool, 0.02, 0.01));
  CHECK_FALSE(wins(&Settings::memory_pool, 0.2, 0.01));
  CHECK_FALSE(wins(&Settings::memory_pool, 10, 100));  // No sensitivity excuses another length.
}

TEST_CASE_METHOD(Simulation,
                 "other dropout masks are no mismatch, but need dropout to explain them") {
  const bool has_dropout = GENERATE(true, false);
  seconds = both_help;
  alter = [&](auto& settings, auto& probe, auto& result) {
    result.drew_random_numbers = has_dropout;
    result.loss += settings.fused_optimizer && !probe.without_dropout ? 1 : 0;
  };
  CHECK(search().config.fused_optimizer == has_dropout);
}

TEST_CASE_METHOD(Simulation, "what cannot finish within the budget is skipped and listed") {
  seconds = [](auto& settings) { return 50 * both_help(settings); };
  offer("compile", &Settings::cuda_graph, 100);
  space.candidates.back().is_demanded = true;
  const auto report = search(60);
  CHECK(now <= 60);
  CHECK(report.config.memory_pool);
  CHECK(report.trials.back().status == Status::skipped);
  CHECK_THAT(report.trials.back().reason, has("of the budget"));
  CHECK_THAT(output, has("of 60 s, best 2.00x, trying memory pool"));
}

TEST_CASE_METHOD(Simulation,
                 "a compile that overruns the budget does not cost the gains before it") {
  seconds = both_help;
  offer("compile", &Settings::cuda_graph, 40);
  space.candidates.back().prior.gain = 1;
  alter = [&](auto& settings, auto&, auto&) { now += settings.cuda_graph ? 200 : 0; };
  const auto report = search(120);
  CHECK(report.speedup() == Approx(2.5));
  CHECK(report.trials.back().status == Status::skipped);
  CHECK_THAT(output, has("never cut short"));
}

TEST_CASE_METHOD(Simulation, "a step of many operations is not compiled, however few its layers") {
  const int operations = GENERATE(50, 5000);
  bool compiled = false;
  offer("compile", &Settings::cuda_graph, 20);
  space.candidates.back().seconds_per_operation = 0.5;
  space.candidates.back().prior.gain = 0.5;
  alter = [&](auto& settings, auto&, auto& result) {
    result.operations = operations;
    compiled |= settings.cuda_graph;
  };
  search(120);
  CHECK(compiled == (operations == 50));
}

TEST_CASE_METHOD(Simulation, "quick steps are not compiled, as no run would pay that back") {
  const double step = GENERATE(0.002, 0.1);
  seconds = [&](auto& settings) { return settings.cuda_graph ? step / 2 : step; };
  offer("compile", &Settings::cuda_graph, 20);
  space.candidates.back().prior.gain = 0.15;
  const auto report = search(120);
  CHECK(report.config.cuda_graph == (step == 0.1));
  CHECK((report.to_text().find("to pay back") == std::string::npos) == (step == 0.1));
}

TEST_CASE_METHOD(Simulation, "slow first steps do not decide that nothing fits") {
  seconds = [&](auto& settings) { return now < 1 ? 0.5 : both_help(settings) / 10; };
  CHECK(search(4).config.fused_optimizer);
}

TEST_CASE("one pause, whenever it comes, does not decide that nothing else fits") {
  for (int paused_call = 0; paused_call < 120; ++paused_call) {
    Simulation simulation;
    int calls = 0;
    simulation.seconds = [&](auto& settings) {
      simulation.now += calls++ == paused_call ? 5 : 0;
      return settings.memory_pool ? 0.005 : 0.01;
    };
    CAPTURE(paused_call);
    CHECK(simulation.search(30).config.memory_pool);
  }
}

TEST_CASE_METHOD(Simulation,
                 "state that trials leave behind is reported, and blames no candidate") {
  const double from = GENERATE(0.05, 0.5);  // Before the first candidate, or after the last.
  seconds = both_help;
  space.candidates.resize(from < 0.5 ? 2 : 1);
  alter = [&](auto&, auto&, auto& result) { result.loss += now > from ? 1 : 0; };
  const auto report = search();
  CHECK_THAT(output, has("warning: the plain step does not repeat"));
  CHECK_THAT(report.to_text(), !has("mismatch"));
  CHECK_FALSE(report.doubt.empty());
}

TEST_CASE_METHOD(Simulation, "a slow step gets its first candidate, and the remedy for the rest") {
  seconds = [](auto& settings) { return settings.fused_optimizer ? 3.6 : 4.5; };
  const auto report = search(120);
  CHECK(now <= 120);
  CHECK(report.config.fused_optimizer);
  CHECK(report.trials.back().status == Status::skipped);
  CHECK_THAT(output, has("120 s are too few") && has("balanced"));
}

TEST_CASE_METHOD(Simulation, "a budget too small for anything gives the baseline") {
  const auto report = search(0.001);
  CHECK(report.winner == 0);
  CHECK(report.trials.size() == 3);
  CHECK(output.empty());
}

TEST_CASE_METHOD(Simulation, "the loader is tried once the step waits for it") {
  space.candidates.insert(space.candidates.begin(),
                          {.label = "native loader",
                           .change = [](auto& s) { s.loader.native = true; },
                           .needs_data_wait = true});
  CHECK_THAT(search().to_text(), has("only 0.0% of a step waits for data"));
  seconds = [&](auto& settings) {
    data_share = settings.fused_optimizer ? 0.2 : 0.01;
    return both_help(settings) * (settings.loader.native ? 0.8 : 1);
  };
  CHECK(search().config.loader.native);
}

TEST_CASE_METHOD(Simulation, "Ctrl-C keeps the best so far") {
  offer("channels_last", &Settings::channels_last);
  seconds = both_help;
  alter = [](auto& settings, auto&, auto&) {
    if (settings.memory_pool) {
      std::raise(SIGINT);
    }
  };
  const auto inherited = std::signal(SIGINT, SIG_DFL);  // A background job's is ignored.
  const InterruptGuard guard;
  const auto report = search();
  std::signal(SIGINT, inherited);
  CHECK(report.interrupted);
  CHECK(report.config == Settings{.fused_optimizer = true});
  CHECK(report.trials[2].status == Status::interrupted);
  CHECK(report.trials[3].status == Status::skipped);
  CHECK(open_trials == 0);
}

TEST_CASE_METHOD(Simulation, "a broken baseline is the caller's error") {
  alter = [](auto&, auto&, auto&) { throw std::domain_error("shapes"); };
  CHECK_THROWS_AS(search(), std::domain_error);
  alter = [](auto&, auto&, auto& result) { result.loss = std::nan(""); };
  CHECK_THROWS_WITH(search(), has("NaN"));
  CHECK(open_trials == 0);
}

TEST_CASE("budgets") {
  CHECK(Budget("Fast").seconds() == 120);
  CHECK(Budget("balanced").seconds() == 360);
  CHECK(Budget("max").seconds() == 900);
  CHECK_THROWS_WITH(Budget("quick"), has("fast, balanced, max"));
  CHECK_THROWS_WITH(Budget(-1), has("positive"));
}

TEST_CASE("the batch finder returns the largest size that it saw fit") {
  for (std::int64_t limit = 1; limit <= 70; ++limit) {
    for (const int start : {1, 2, 7, 50}) {
      std::set<std::int64_t> tried;
      const auto fits = [&](auto size) { return *tried.insert(size).first <= limit; };
      const auto found = largest_batch(fits, start, 50);
      CHECK(found == std::min<std::int64_t>(limit, 50));
      CHECK(tried.contains(found));
      CHECK(*tried.rbegin() <= 50);
    }
  }
  CHECK_THROWS_WITH(largest_batch([](auto) { return false; }, 2, 8), has("batch of 1"));
  CHECK_THROWS_AS(largest_batch([](auto) { return true; }, 9, 8), std::invalid_argument);
}

TEST_CASE("auto_bs backs off from the edge of memory, within its limits") {
  const auto up_to = [](int limit) { return [limit](auto size) { return size <= limit; }; };
  CHECK(grow_batch(up_to(1000), 32, 4096, 50000).size == 800);
  CHECK(grow_batch(up_to(100000), 32, 4096, 50000).size == 4096);
  CHECK(grow_batch(up_to(100000), 32, 4096, 99).size == 99);
  CHECK(grow_batch(up_to(33), 32, 4096, 50000).size == 32);
}
