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
  CHECK(same.now == 0);
  CHECK_THAT(same.output, has("cached"));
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

TEST_CASE("the cache's folder") {
  const auto folder = [](std::map<std::string, std::string> variables) {
    variables["HOME"] = "/h";
    return cache_folder(Environment(variables)).string();
  };
  CHECK(folder({}) == "/h/.cache/autotrainer");
  CHECK(folder({{"XDG_CACHE_HOME", "/x"}}) == "/x/autotrainer");
  CHECK(folder({{"XDG_CACHE_HOME", "/x"}, {"AUTOTRAINER_CACHE_DIR", "~/c"}}) == "/h/c");
}
