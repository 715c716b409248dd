// Tests the cache of search results: when an entry is reused, and concurrent access to it.

#include <thread>

#include "base/files.h"
#include "catch.h"
#include "simulation.h"

using namespace autotrainer;
namespace fs = std::filesystem;

namespace {

struct Cached : Simulation {
  explicit Cached(const fs::path& folder) : options{.folder = folder} {
    seconds = [](auto& settings) { return settings.fused_optimizer ? 0.005 : 0.01; };
  }

  Report run() {
    return search_cached(*this, space, options, log_into(output), [this] { return now; });
  }

  SearchOptions options;
};

}  // namespace

TEST_CASE("a result is reused only for the same workload, hardware and options") {
  const TempFolder folder;
  const auto first = Cached(folder.path).run();
  Cached same(folder.path);
  CHECK(same.run().config == first.config);
  CHECK(same.now == Approx(0.005 + 0.01));  // One probe each of the winner and the baseline.
  CHECK_THAT(same.output, has("cached") && has("except for what they print"));
  const std::vector<std::function<void(Cached&)>> changes = {
      [](auto& c) { c.options.workload = "wider"; },
      [](auto& c) { c.options.budget = "max"; },
      [](auto& c) { c.options.cache = Cache::refresh; },
      [](auto& c) { c.options.cache = Cache::off; },
      [](auto& c) { c.space.hardware = "H100"; },
      [](auto& c) { c.space.baseline.threads = 4; },
      [](auto& c) { c.space.candidates[0].obstacle = "ruled out"; }};
  for (const auto& change : changes) {
    Cached other(folder.path);
    change(other);
    CHECK_FALSE(other.run().cached);
  }
}

TEST_CASE("a result is reused for a loader with persistent workers") {
  const TempFolder folder;
  for (const bool is_second : {false, true}) {
    Cached search(folder.path);
    search.space.baseline.loader = {.workers = 2, .prefetch = 2, .persistent = true};
    const auto report = search.run();
    CHECK(report.cached == is_second);
    CHECK(report.config.others.empty());
  }
}

TEST_CASE("a corrupt entry is measured again and replaced") {
  const TempFolder folder;
  Cached(folder.path).run();
  const auto path = fs::directory_iterator(folder.path)->path();
  const auto good = read_file(path).value_or("");
  const auto with = [&](const std::string& from, const std::string& to) {
    return std::string(good).replace(good.find(from), from.size(), to);
  };
  for (const auto& bad :
       {std::string(), good.substr(0, good.size() / 2), std::string("[]"), std::string("\xff\xfe"),
        with("\"winner\": 1", "\"winner\": 9"), with("\"format\": 1", "\"format\": 2"),
        with("\"threads\": 1", "\"threads\": -5")}) {
    write_file(path, bad);
    Cached again(folder.path);
    const auto report = again.run();
    CHECK_FALSE(report.cached);
    CHECK(report.config == Settings{.fused_optimizer = true});
    CHECK_THAT(again.output, has("measuring again"));
    CHECK(Cached(folder.path).run().cached);
  }
}

TEST_CASE("a cache that cannot be written is a warning") {
  const TempFolder folder;
  write_file(folder.path / "file", "");  // Unlike permissions, this stops root too.
  Cached search(folder.path / "file" / "cache");
  CHECK(search.run().config.fused_optimizer);
  CHECK_THAT(search.output, has("was not cached") && has("AUTOTRAINER_CACHE_DIR"));
}

TEST_CASE("concurrent writers never show a reader half an entry") {
  const TempFolder folder;
  std::vector<std::string> outputs(4);
  {
    std::vector<std::jthread> threads;
    threads.reserve(outputs.size());
    for (auto& output : outputs) {
      threads.emplace_back([&] {
        for (int i = 0; i < 40; ++i) {
          Cached search(folder.path);
          search.options.cache = i % 2 == 0 ? Cache::refresh : Cache::use;
          search.run();
          output += search.output;
        }
      });
    }
  }
  for (const auto& output : outputs) {
    CHECK_THAT(output, has("cached") && !has("warning"));
  }
  CHECK(std::distance(fs::directory_iterator(folder.path), {}) == 1);
}

TEST_CASE("an interrupted search is not cached") {
  const TempFolder folder;
  Cached search(folder.path);
  search.alter = [](auto&, auto&, auto&) { throw TrialError::interrupted(); };
  CHECK(search.run().interrupted);
  CHECK(fs::is_empty(folder.path));
}

TEST_CASE("a search that could not measure is not cached") {
  using Pace = std::function<double(Cached&)>;
  const std::vector<std::pair<Pace, std::string>> machines = {
      {[](auto&) { return 100.0; }, "judge no candidate"},
      {[](auto& search) {
         search.noise = 0.25;
         return 0.01;
       },
       "noise drowned"},
      {[](auto& search) {
         return search.applied == Settings{} ? 0.01 : throw std::runtime_error("out of memory");
       },
       "no candidate could be timed"},
      {[](auto& search) { return search.applied.memory_pool ? 400.0 : 0.01; }, "much slower"},
      {[calls = 0](auto& search) mutable {
         const bool is_fused = search.applied.fused_optimizer;
         return !is_fused ? 0.01 : calls++ / 2 % 5 < 3 ? 0.005 : 0.03;
       },
       "could not be confirmed"}};
  for (const auto& machine : machines) {
    const TempFolder folder;
    Cached busy(folder.path);
    busy.seconds = [&](auto&) { return machine.first(busy); };
    busy.run();
    CHECK_THAT(busy.output, has("not cached") && has(machine.second));
    CHECK(Cached(folder.path).run().config.fused_optimizer);
  }
}

TEST_CASE("a search that had time for a part is reused, unless the machine was busy then") {
  const TempFolder folder;
  const auto run = [&](double step) {
    Cached search(folder.path);
    search.options.budget = "fast";
    search.seconds = [&](auto& settings) { return settings.fused_optimizer ? 0.8 * step : step; };
    return search.run();
  };
  CHECK(run(4.5).trials.back().status == Status::skipped);
  CHECK(run(4).cached);
  const auto idle = run(0.3);
  CHECK_FALSE(idle.cached);
  CHECK(idle.trials.back().status == Status::not_faster);
  CHECK(run(0.03).cached);
}

TEST_CASE("fewer threads that won on a busy machine are measured again on an idle one") {
  const TempFolder folder;
  const auto run = [&](double with_all_threads) {
    Cached search(folder.path);
    search.space.baseline.threads = 8;
    search.space.candidates = {
        {.label = "threads=1", .change = [](Settings& settings) { settings.threads = 1; }}};
    search.seconds = [&](auto& settings) {
      return settings.threads == 1 ? 0.02 : with_all_threads;
    };
    return search.run();
  };
  CHECK(run(0.05).config.threads == 1);
  CHECK(run(0.05).cached);
  CHECK(run(0.005).config.threads == 8);
}

TEST_CASE("a cached winner that has stopped agreeing with the baseline is not used") {
  const TempFolder folder;
  Cached(folder.path).run();
  Cached edited(folder.path);
  edited.alter = [](auto& settings, auto&, auto& result) {
    result.loss += settings.fused_optimizer ? 1 : 0;
  };
  CHECK(edited.run().config == Settings{});
  CHECK_THAT(edited.output, has("cached result is not used (the loss differs"));
}

TEST_CASE("the cache's folder") {
  const auto folder = [](std::map<std::string, std::string> variables) {
    variables["HOME"] = "/h";
    return cache_folder(Environment(variables)).string();
  };
  CHECK(folder({}) == "/h/.cache/autotrainer");
  CHECK(folder({{"XDG_CACHE_HOME", "/x"}}) == "/x/autotrainer");
  CHECK(folder({{"XDG_CACHE_HOME", "/x"}, {"AUTOTRAINER_CACHE_DIR", "~/c"}}) == "/h/c");
}
