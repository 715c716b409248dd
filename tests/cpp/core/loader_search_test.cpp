// Tests the search for loader settings, on simulated workloads.

#include "search/loader_search.h"

#include <algorithm>

#include "catch.h"
#include "fixtures.h"
#include "support.h"

using namespace autotrainer;

namespace {

/// A workload whose times follow from its knobs, on a clock of its own.
struct Modelled final : WorkloadSubject {
  WorkloadTraits traits() override { return facts; }
  void apply(const Settings& given, double /*seconds*/) override {
    settings = given;
    times.clear();
  }
  void undo() override {}
  Fingerprint probe(const Probe& /*probe*/) override {
    return {.loss = settings.loader.native ? native_loss : 1};
  }
  std::vector<StepTime> step_times() override { return times; }
  DeviceMemory device_memory() override {
    return {.resting_bytes = kGiB,
            .peak_bytes = kGiB + (settings.loader.batch_size * sample_bytes)};
  }

  double advance(int steps) override {
    const auto& loader = settings.loader;
    if (loader.workers >= dying_workers) {
      throw std::runtime_error("worker killed");
    }
    const double scale = static_cast<double>(loader.batch_size) / 32;
    const double step = compute * (1 + scale) / 2;
    const double own = loading * scale / (loader.native ? 10 : 1);
    const double wait = loader.workers == 0 ? own : std::max(0.0, (own / loader.workers) - step);
    for (int i = 0; i < steps; ++i) {
      const bool restarts = times.empty() || (times.size() == 1 && loader.persistent);
      const double start = times.empty() && loader.workers > 0 ? worker_start : 0;
      times.push_back({.wait = restarts ? own + start : wait,
                       .compute = step,
                       .loading = wait * busy,
                       .begins_epoch = restarts});
      now += times.back().wait + step;
    }
    return 0;
  }

  LoaderReport search(const LoaderSearchOptions& options = {}) {
    const auto runner = [&](const TrialRequest& given) {
      return carry_out(*this, given, [&] { return now; });
    };
    return search_loader(runner, share, options, Log(false));
  }

  Share share{.cores = 16, .threads = 16, .memory_bytes = 64 * kGiB, .shared_memory_bytes = kGiB};
  WorkloadTraits facts{.loader = {.batch_bytes = 1 << 20, .native_obstacle = "it is custom"},
                       .samples = 32000,
                       .batch_size = 32,
                       .threads = 16};
  double loading = 0.05;
  double compute = 0.01;
  double busy = 1;
  double worker_start = 0.2;
  double native_loss = 1;
  int dying_workers = 1000;
  std::int64_t sample_bytes = 0;
  Settings settings;
  std::vector<StepTime> times;
  double now = 0;
};

bool tried_workers(const LoaderReport& report) {
  return std::ranges::any_of(report.trials, [](auto& t) { return t.knobs.loader.workers > 0; });
}

}  // namespace

TEST_CASE("an input-bound job gets enough workers in one trial") {
  const auto report = Modelled().search();
  CHECK_THAT(report.baseline.diagnosis(), has("input-bound: 83%") && has("computes each batch"));
  CHECK(report.winner == 0);
  CHECK(report.best().knobs.label() == "workers=7, prefetch=2, persistent, threads=9, batch=32");
  CHECK(report.best().speedup == Approx(6).epsilon(0.02));
}

TEST_CASE("no loader setting is called not faster beside a ratio above the winner's") {
  Modelled job;
  job.loading = 0.0001;
  job.facts.loader.native_obstacle = "";
  const auto runner = [&](const TrialRequest& given) {
    auto outcome = carry_out(job, given, [&] { return job.now; });
    outcome.speedup = given.knobs.memory_pool ? 1.02 : std::min(outcome.speedup, 1.0);
    return outcome;
  };
  const auto report = search_loader(runner, job.share, {}, Log(false));
  CHECK_FALSE(report.winner);
  const auto best = std::ranges::max(report.trials, {}, &LoaderTrial::speedup);
  CHECK(best.speedup == 1.02);
  CHECK(best.status == Status::unconfirmed);
}

TEST_CASE("a compute-bound job spends no trial on workers, and keeps its baseline") {
  Modelled job;
  job.loading = 0.0005;
  const auto report = job.search();
  CHECK_FALSE(tried_workers(report));
  CHECK_FALSE(report.winner);
  CHECK_THAT(report.to_text(), has("compute-bound") && has("not tried: workers (only 4.8%"));
}

TEST_CASE("AUTOTRAINER_WITHOUT rules techniques out of the loader's search") {
  Modelled job;
  job.facts.loader.native_obstacle = "";
  REQUIRE(job.search().best().knobs.loader.native);
  {
    const ScopedVariable without("AUTOTRAINER_WITHOUT", "native_loader,threads,memory_pool");
    CHECK(job.search().best().knobs.label() ==
          "workers=7, prefetch=2, persistent, threads=16, batch=32");
  }
  const ScopedVariable without("AUTOTRAINER_WITHOUT", "all");
  const auto report = job.search();
  CHECK(report.trials.empty());
  CHECK_THAT(report.to_text(), has("workers (AUTOTRAINER_WITHOUT rules it out"));
}

TEST_CASE("workers that start slowly lose on a short epoch, and win on a long one") {
  Modelled job;
  job.worker_start = 2;
  job.facts.loader.can_persist = false;
  CHECK(job.search().winner);
  job.facts.samples = 32L * 20;
  CHECK_FALSE(job.search().winner);
  job.facts.loader.can_persist = true;
  CHECK(job.search().best().knobs.loader.persistent);
}

TEST_CASE("workers are limited by cores only if they compute, and by shared memory always") {
  Modelled job;
  job.share.cores = 2;
  CHECK(job.search().best().knobs.loader.workers == 2);
  job.busy = 0.01;
  CHECK(job.search().best().knobs.loader.workers == 7);
  job.share.shared_memory_bytes = 8 << 20;
  CHECK(job.search().best().knobs.loader ==
        LoaderSettings{.workers = 5, .prefetch = 1, .persistent = true, .batch_size = 32});
}

TEST_CASE("after a trial fails the search goes on with fewer workers, within max_trials") {
  Modelled job;
  job.dying_workers = 4;
  const auto report = job.search({.max_trials = 2});
  REQUIRE(report.trials.size() == 2);
  CHECK(report.trials[0].status == Status::failed);
  CHECK(report.trials[0].reason == "worker killed");
  CHECK(report.best().knobs.loader.workers == 3);
  CHECK_THAT(report.to_text(), has("max_trials is reached"));
}

TEST_CASE("the native loader wins only if the loss is the baseline's") {
  Modelled job;
  job.facts.loader.native_obstacle = "";
  CHECK(job.search().best().knobs.loader.native);
  CHECK_FALSE(tried_workers(job.search()));
  job.native_loss = 1.1;
  const auto report = job.search();
  CHECK(report.trials.front().status == Status::mismatch);
  CHECK(report.best().knobs.loader.workers > 0);
}

TEST_CASE("auto_batch fills at most 80% of a GPU, and nothing else changes the batch") {
  Modelled job;
  job.loading = 0;
  job.facts.device_bytes = 10 * kGiB;
  job.sample_bytes = kGiB / 100;
  CHECK(job.search().best().knobs.loader.batch_size == 32);
  const auto report = job.search({.auto_batch = true});
  CHECK(report.trials.front().knobs.loader.non_blocking);
  CHECK(report.best().peak_device_bytes <= 8 * kGiB);
  CHECK(report.best().peak_device_bytes > 7 * kGiB);
  CHECK_THAT(report.to_text(), has("changes the recipe"));
}

TEST_CASE("a leader that does not win again gives way to the baseline") {
  Modelled job;
  const auto runner = [&](const TrialRequest& given) {
    const auto outcome = carry_out(job, given, [&] { return job.now; });
    job.loading = outcome.status == Status::faster ? 0 : job.loading;
    return outcome;
  };
  const auto report = search_loader(runner, job.share, {}, Log(false));
  CHECK(report.trials.front().status == Status::unconfirmed);
  CHECK(report.best().status == Status::baseline);
}

TEST_CASE("a user's names stay text in every report") {
  const std::string name = "<script>alert(1)</script> | *b* [x](y)\n# \x1b[31m";
  const auto report = Modelled().search({.name = name, .description = name});
  CHECK_THAT(report.to_html(), !has("<script") && has("&#60;script&#62;"));
  CHECK_THAT(report.to_markdown(), has(R"(\<script\>alert(1)\</script\> \| \*b\* \[x\](y) \#)"));
  CHECK_THAT(report.to_text(), !has("\x1b") && !has("\n#"));
}
