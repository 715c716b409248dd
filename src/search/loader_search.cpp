// Decides which input-pipeline settings to try, and in what order: the native loader, workers,
// pinned memory, batch size, the memory pool, threads and prefetch depth.

#include "search/loader_search.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "autotrainer/plan/technique_filter.h"
#include "base/errors.h"
#include "base/format.h"
#include "base/text.h"
#include "search/standings.h"

namespace autotrainer {
namespace {

// Removing a shorter wait cannot gain enough to win.
constexpr double kWorthHiding = 1 - (1 / kLeastSpeedup);
constexpr double kBatchMemoryShare = 0.8;
constexpr int kPrefetch = 2;

std::int64_t part_of(std::int64_t bytes, double share) {
  return static_cast<std::int64_t>(static_cast<double>(bytes) * share);
}

class LoaderSearch {
 public:
  LoaderSearch(const TrialRunner& runner, const Share& share, const LoaderSearchOptions& options,
               const Log& log)
      : runner_(runner), share_(share), options_(options), log_(log) {
    report_.name = options.name;
    report_.description = options.description;
  }

  LoaderReport run() && {
    const double begin = steady_seconds();
    measure_baseline();
    if (traits_.loader.is_mostly_own_code) {
      try_workers();
      try_native();
    } else {
      try_native();
      try_workers();
    }
    try_pinning();
    try_batch_sizes();
    try_memory_pool();
    try_threads();
    try_prefetch();
    confirm();
    write_standings();
    report_.search_seconds = steady_seconds() - begin;
    return std::move(report_);
  }

 private:
  // Row 0 of the standings is the baseline, which the report keeps apart from its trials.
  const LoaderTrial& leader() const {
    return standings_.leader() == 0 ? report_.baseline : report_.trials[standings_.leader() - 1];
  }
  bool on_gpu() const { return traits_.device_bytes > 0; }

  TrialRequest request(const Knobs& knobs) const {
    return {.knobs = knobs,
            .steps = options_.steps,
            .warmup = options_.warmup,
            .seconds = std::min(options_.timeout_s, 1e9)};
  }

  void measure_baseline() {
    const auto outcome = runner_(request({}));
    if (outcome.status == Status::interrupted) {
      throw TrialError::interrupted();
    }
    if (outcome.status != Status::baseline) {
      throw std::runtime_error("The workload does not run with a plain loader: " + outcome.reason);
    }
    traits_ = outcome.traits;
    report_.baseline = {outcome.profile, Status::baseline, 1};
    log_.info(outcome.profile.diagnosis());
  }

  Outcome paired(const Knobs& knobs, const Knobs& reference) {
    auto given = request(knobs);
    given.reference = reference;
    given.memory_limit = memory_limit(knobs);
    given.device_limit = is_grown(knobs) ? part_of(traits_.device_bytes, kBatchMemoryShare) : 0;
    auto outcome = runner_(given);
    report_.interrupted = outcome.status == Status::interrupted;
    return outcome;
  }

  bool is_grown(const Knobs& knobs) const {
    return knobs.loader.batch_size > report_.baseline.knobs.loader.batch_size;
  }

  std::int64_t memory_limit(const Knobs& knobs) const {
    const double share = is_grown(knobs) && !on_gpu() ? kBatchMemoryShare : 0.9;
    return options_.memory_limit.value_or(part_of(share_.memory_bytes, share));
  }

  /// Records `what` as not tried if there is a `reason`, and returns whether there is.
  bool skips(const std::string& what, const std::string& reason) {
    if (!reason.empty()) {
      report_.skipped.emplace_back(what, reason);
    }
    return !reason.empty();
  }

  std::string too_little_wait(double least) const {
    const double wait = leader().data_wait_frac;
    return wait >= least ? "" : fmt::format("only {:.1f}% of the time waits for data", 100 * wait);
  }

  std::string reason_to_stop() const {
    const bool spent = std::ssize(report_.trials) >= options_.max_trials;
    return report_.interrupted ? "Ctrl-C" : (spent ? "max_trials is reached" : "");
  }

  Status attempt(const Knobs& knobs) {
    if (knobs == leader().knobs || std::ranges::count(report_.trials, knobs, &Profile::knobs) > 0 ||
        skips(knobs.label(), reason_to_stop())) {
      return Status::skipped;
    }
    log_.info(fmt::format("trial {}: {}", report_.trials.size() + 1, knobs.label()));
    const auto outcome = paired(knobs, leader().knobs);
    report_.trials.push_back({outcome.profile, outcome.status, 0, first_line(outcome.reason)});
    if (outcome.speedup > 0) {
      standings_.add(report_.trials.size(), outcome.speedup, outcome.status == Status::faster);
    }
    return outcome.status;
  }

  /// Sets the winner and the speedups, and derives each throughput from its speedup. That comes
  /// from paired timings, so the machine's drift does not show as a gain.
  void write_standings() {
    for (std::size_t row = 1; row <= report_.trials.size(); ++row) {
      auto& trial = report_.trials[row - 1];
      trial.speedup = standings_.speedup(row).value_or(0);
      trial.throughput = report_.baseline.throughput * trial.speedup;
      standings_.qualify(row, trial.status, trial.reason);
    }
    if (standings_.leader() != 0) {
      report_.winner = standings_.leader() - 1;
    }
  }

  void try_native() {
    report_.native_parts = traits_.loader.native_parts;
    if (!skips("native loader", filter_.obstacle_to("native_loader")) &&
        !skips("native loader", traits_.loader.native_obstacle) &&
        !skips("native loader",
               leader().knobs.loader.workers > 0 ? "" : too_little_wait(kWorthHiding))) {
      auto knobs = leader().knobs;
      // Workers that lead here are measured against the native loader's threads.
      knobs.loader = {.native = true, .batch_size = knobs.loader.batch_size};
      knobs.threads = report_.baseline.knobs.threads;
      knobs.loader.pin_memory = knobs.loader.non_blocking =
          on_gpu() && filter_.allows("pin_memory");
      attempt(knobs);
    }
  }

  /// Returns the cores that one worker needs. Workers that mostly wait for a disk need less than
  /// one.
  double cores_per_worker() const { return std::clamp(report_.baseline.loading_share, 0.125, 1.0); }

  std::int64_t room_in_queues(const Knobs& knobs) const {
    return batches_in_shared_memory(
        share_, traits_.loader.batch_bytes * knobs.loader.batch_size / traits_.batch_size);
  }

  int most_workers() const {
    constexpr std::int64_t kMostWorkers = 64;
    const auto& plain = report_.baseline.knobs;
    const auto steps = traits_.samples / plain.loader.batch_size;
    return static_cast<int>(
        std::min({std::int64_t{std::lround(share_.cores / cores_per_worker())},
                  room_in_queues(plain), steps > 0 ? steps : kMostWorkers, kMostWorkers}));
  }

  std::string thread_obstacle() const {
    return traits_.threads_set_by_user ? "OMP_NUM_THREADS is set" : filter_.obstacle_to("threads");
  }

  Knobs with_workers(int count) const {
    auto knobs = leader().knobs;
    knobs.loader.native &= !traits_.loader.is_native_whole;
    knobs.loader.workers = count;
    knobs.loader.prefetch =
        room_in_queues(knobs) >= std::int64_t{count} * kPrefetch ? kPrefetch : 1;
    knobs.loader.persistent = traits_.loader.can_persist;
    // Compute threads that share a core stall all the others.
    if (!on_gpu() && thread_obstacle().empty()) {
      const int free = share_.cores - static_cast<int>(std::lround(count * cores_per_worker()));
      knobs.threads = std::clamp(free, 1, traits_.threads);
    }
    return knobs;
  }

  /// Returns whether workers have had two trials, and the last one is needed for threads.
  bool must_leave_a_trial() const {
    const auto done = std::ssize(report_.trials);
    return traits_.loader.is_mostly_own_code && done >= 2 && done + 1 == options_.max_trials;
  }

  /// Tries worker counts, starting with enough to hide the wait for data. It then tries more while
  /// the wait remains, or fewer after a trial that was not faster.
  void try_workers() {
    const int most = most_workers();
    if (skips("workers", filter_.obstacle_to("workers")) ||
        skips("workers",
              leader().knobs.loader.native && traits_.loader.is_native_whole && most <= share_.cores
                  ? "the native loader has a thread for each core"
                  : "") ||
        skips("workers", too_little_wait(kInputBound)) ||
        skips("workers", traits_.loader.worker_obstacle) ||
        skips("workers", most < 1 ? "shared memory is too small for their batches" : "")) {
      return;
    }
    const double wait = report_.baseline.data_wait_frac;
    const double enough = std::ceil(1.25 * wait / std::max(1 - wait, 1e-3));
    int count = static_cast<int>(std::min<double>(enough, most));
    int too_many = most + 1;
    while (count > leader().knobs.loader.workers && count < too_many && !must_leave_a_trial()) {
      const auto status = attempt(with_workers(count));
      if (status == Status::skipped || (status == Status::faster && !leader().input_bound())) {
        return;
      }
      too_many = status == Status::faster ? too_many : count;
      const int halfway = (leader().knobs.loader.workers + too_many) / 2;
      count = too_many > most ? std::min(2 * count, most) : halfway;
    }
  }

  void try_pinning() {
    if (!skips("pin_memory, non_blocking", on_gpu() ? "" : "there is no GPU to copy to") &&
        !skips("pin_memory, non_blocking", filter_.obstacle_to("pin_memory")) &&
        traits_.loader.pinnable) {
      auto knobs = leader().knobs;
      knobs.loader.pin_memory = knobs.loader.non_blocking = true;
      attempt(knobs);
    }
  }

  /// Returns the next batch size to try. On a GPU it is predicted from the memory that a sample
  /// takes. On the host it grows in steps, as running out of memory there may kill any process.
  std::int64_t next_batch_size() const {
    constexpr std::int64_t kMostBatch = 4096;
    constexpr std::int64_t kLeastSteps = 4;
    const auto& best = leader();
    const auto current = best.knobs.loader.batch_size;
    auto size = current *
                std::min<std::int64_t>(4, memory_limit(best.knobs) / (1 + best.peak_memory_bytes));
    if (on_gpu()) {
      const auto room =
          part_of(traits_.device_bytes, kBatchMemoryShare) - best.resting_device_bytes;
      size =
          part_of(room, 0.95) * current / (1 + best.peak_device_bytes - best.resting_device_bytes);
    }
    if (const auto queued = best.knobs.loader.workers * best.knobs.loader.prefetch; queued > 0) {
      size = std::min(size, current * room_in_queues(best.knobs) / queued);
    }
    size = std::min({size, kMostBatch, traits_.samples > 0 ? traits_.samples / kLeastSteps : size});
    return size > 8 ? size / 8 * 8 : size;
  }

  void try_batch_sizes() {
    if (!options_.auto_batch) {
      return;
    }
    auto knobs = leader().knobs;
    auto& size = knobs.loader.batch_size = next_batch_size();
    const auto is_larger = [&] { return size > leader().knobs.loader.batch_size; };
    skips("a larger batch", is_larger() ? "" : "memory or the data set leaves no room for one");
    while (is_larger()) {
      const auto status = attempt(knobs);
      if (status != Status::out_of_memory && (status != Status::faster || on_gpu())) {
        return;
      }
      size = status == Status::faster ? next_batch_size() : size / 2;
    }
  }

  /// Tries the memory pool. Without it, page faults depend on how batches happen to lie in the
  /// heap, and can cost a third of the time.
  void try_memory_pool() {
    if (!on_gpu() && !skips("memory pool", filter_.obstacle_to("memory_pool"))) {
      auto knobs = leader().knobs;
      knobs.memory_pool = true;
      attempt(knobs);
    }
  }

  void try_threads() {
    if (skips("threads", thread_obstacle())) {
      return;
    }
    std::set<int, std::greater<>> counts = {1};
    if (!on_gpu()) {
      counts.insert({share_.threads, std::max(1, share_.threads / 2)});
    }
    for (const int count : counts) {
      auto knobs = leader().knobs;
      const bool fewer = count < std::exchange(knobs.threads, count);
      if (attempt(knobs) == Status::not_faster && fewer) {
        return;
      }
    }
  }

  /// Tries a deeper queue. That evens out batches of uneven cost, but cannot help workers that are
  /// too slow.
  void try_prefetch() {
    auto knobs = leader().knobs;
    knobs.loader.prefetch *= 2;
    const bool fits =
        room_in_queues(knobs) >= std::int64_t{knobs.loader.workers} * knobs.loader.prefetch;
    if (knobs.loader.workers > 0 && !skips("more prefetch", too_little_wait(kWorthHiding)) &&
        !skips("more prefetch", fits ? "" : "shared memory is too small")) {
      attempt(knobs);
    }
  }

  /// Times the best trial against the baseline again. Its first win was picked from several tries,
  /// so it may be luck.
  void confirm() {
    while (standings_.leader() != 0 && !report_.interrupted) {
      auto& trial = report_.trials[standings_.leader() - 1];
      log_.info("timing the leader against the baseline again");
      const auto outcome = paired(trial.knobs, report_.baseline.knobs);
      if (outcome.status == Status::faster) {
        standings_.confirm(outcome.speedup);
        return;
      }
      if (!report_.interrupted) {
        trial.status = Status::unconfirmed;
        trial.reason = "measured again: " + first_line(outcome.reason);
        standings_.withdraw(outcome.speedup > 0 ? std::optional(outcome.speedup) : std::nullopt);
      }
    }
  }

  const TrialRunner& runner_;
  const Share& share_;
  const LoaderSearchOptions& options_;
  const Log& log_;
  TechniqueFilter filter_ = TechniqueFilter::read();
  WorkloadTraits traits_;
  LoaderReport report_;
  Standings standings_;
};

}  // namespace

void validate(const LoaderSearchOptions& options) {
  check_steps(options.steps, options.warmup);
  require(options.max_trials >= 0,
          fmt::format("max_trials is {}. Give 0 or more.", options.max_trials));
  require(options.timeout_s > 0,
          fmt::format("timeout_s is {}. Give a positive number of seconds.", options.timeout_s));
  require(options.memory_limit.value_or(1) > 0, "memory_limit is not positive. Give it in bytes.");
}

LoaderReport search_loader(const TrialRunner& runner, const Share& share,
                           const LoaderSearchOptions& options, const Log& log) {
  validate(options);
  return LoaderSearch(runner, share, options, log).run();
}

}  // namespace autotrainer
