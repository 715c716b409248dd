// Searches for the fastest step: tries each candidate on top of the leader, which is the fastest
// trial so far, and confirms the last leader against the baseline.

#include "autotrainer/search/step_search.h"

#include <algorithm>
#include <deque>

#include "base/format.h"
#include "base/text.h"
#include "search/parity_check.h"

namespace autotrainer {
namespace {

constexpr double kBlockSeconds = 0.1;
constexpr double kQuietSeconds = 3;  // A search shorter than this shows no progress.

class StepSearch {
 public:
  StepSearch(Subject& subject, const SearchSpace& space, Budget budget, const Log& log, Clock clock)
      : space_(space),
        budget_(budget.seconds()),
        log_(log),
        experiment_(subject, std::move(clock)),
        parity_(experiment_, space) {
    for (const auto& candidate : space.candidates) {
      queue_.push_back({.candidate = &candidate});
    }
    report_.trials.push_back(
        {.label = "baseline", .config = space.baseline, .status = Status::baseline, .speedup = 1});
  }

  Report run() && {
    std::exception_ptr original;
    const auto error = experiment_.attempt([&] {
      try {
        measure_baseline();
        try_candidates();
        confirm();
      } catch (const std::exception&) {
        original = std::current_exception();
        throw;
      }
    });
    if (error && error->status() != Status::interrupted) {
      std::rethrow_exception(original);
    }
    report_.interrupted = error.has_value();
    return finish();
  }

 private:
  enum class Turn : std::uint8_t { first, deferred, retry };

  struct Entry {
    const Candidate* candidate;
    Turn turn = Turn::first;
  };

  const Trial& leader() const { return report_.trials[leaders_.back()]; }

  /// Returns the time that is kept for the leader's second win. With slow steps it is only just
  /// enough, or nothing could be tried.
  double reserve() const {
    const double least = experiment_.shortest_comparison();
    return std::max(std::clamp(budget_ / 4, 1.2 * least, 2 * least), budget_ / 20);
  }
  double time_for_candidates() const { return budget_ - reserve() - experiment_.elapsed(); }

  void measure_baseline() {
    if (!parity_.reference().finite()) {
      throw std::runtime_error(
          "The loss or the gradients of the plain step are NaN or infinite, so nothing can be "
          "compared with it. Check the batch and the loss function.");
    }
    const auto timing =
        experiment_.calibrate(space_.baseline, std::min(kBlockSeconds, budget_ / 200));
    baseline_seconds_ = {timing.seconds_per_step};
    data_share_ = timing.data_share;
  }

  bool lacks_data_wait(const Candidate& candidate) const {
    return candidate.needs_data_wait && data_share_ < 1 - (1 / kLeastSpeedup);
  }

  void try_candidates() {
    while (!queue_.empty()) {
      const auto entry = queue_.front();
      queue_.pop_front();
      const auto& candidate = *entry.candidate;
      if (lacks_data_wait(candidate) && entry.turn == Turn::first) {
        requeue(candidate, Turn::deferred);  // The loader may matter once the step is faster.
      } else if (entry.turn != Turn::retry || has_time_to_spare()) {
        inconclusive_ = false;
        try_candidate(candidate);
        // A burst of noise on a shared machine can hide a large gain, and it passes.
        if (inconclusive_ && entry.turn != Turn::retry && candidate.setup_seconds == 0) {
          requeue(candidate, Turn::retry);
        }
      }
    }
  }

  bool has_time_to_spare() const { return experiment_.elapsed() < budget_ / 3; }

  /// Queues a candidate again, after the other cheap ones and before anything is compiled.
  void requeue(const Candidate& candidate, Turn turn) {
    const auto costly = [](auto& other) { return other.candidate->setup_seconds > 0; };
    queue_.insert(std::ranges::find_if(queue_, costly), {.candidate = &candidate, .turn = turn});
  }

  double seconds_for(const Candidate& candidate) const {
    return candidate.setup_seconds + (1.2 * experiment_.shortest_comparison());
  }

  /// Returns whether time is the only thing that keeps a candidate from being tried.
  bool lacks_time(const Candidate& candidate) const {
    return candidate.obstacle.empty() && !lacks_data_wait(candidate) &&
           seconds_for(candidate) > time_for_candidates();
  }

  std::string reason_to_skip(const Candidate& candidate) const {
    if (!candidate.obstacle.empty()) {
      return candidate.obstacle;
    }
    if (lacks_data_wait(candidate)) {
      return fmt::format("only {:.1f}% of a step waits for data", 100 * data_share_);
    }
    if (lacks_time(candidate)) {
      return fmt::format("it needs about {:.1f} s, and {:.1f} s of the budget are free",
                         seconds_for(candidate), std::max(0.0, time_for_candidates()));
    }
    return {};
  }

  void try_candidate(const Candidate& candidate) {
    Trial trial{.label = candidate.label, .changes = leader().changes, .config = leader().config};
    trial.changes.push_back(candidate.label);
    candidate.change(trial.config);
    if (trial.config == leader().config) {
      return;
    }
    trial.reason = reason_to_skip(candidate);
    lacked_time_ |= candidate.setup_seconds == 0 && lacks_time(candidate);
    report_.trials.push_back(std::move(trial));
    if (auto& listed = report_.trials.back(); listed.reason.empty()) {
      listed.label = join(differences(listed.config, space_.baseline), " + ");
      experiment_.set_deadline(budget_ - reserve());
      record_failure(listed, [&] {
        show_progress(candidate.label, candidate.setup_seconds);
        measure(listed);
      });
    }
  }

  void record_failure(Trial& trial, const std::function<void()>& work) {
    if (const auto error = experiment_.attempt(work)) {
      trial.status = error->status();
      trial.reason = error->what();
      if (trial.status == Status::interrupted) {
        throw TrialError::interrupted();
      }
    }
  }

  void measure(Trial& trial) {
    const auto& settings = trial.config;
    const double begin = experiment_.elapsed();
    const auto fingerprint = experiment_.probe(settings);
    if (settings.compile != CompileMode::off) {
      experiment_.rehearse(leader().config, settings);
      trial.compile_seconds = experiment_.elapsed() - begin;
    }
    parity_.check(settings, fingerprint);
    const auto paired = compare(leader().config, settings, time_for_one_candidate());
    trial.speedup = leader().speedup.value_or(1) * paired.comparison.speedup();
    trial.status = paired.comparison.wins() ? Status::faster : Status::not_faster;
    if (paired.comparison.wins()) {
      leaders_.push_back(report_.trials.size() - 1);
      data_share_ = paired.candidate_data_share;
    } else if (paired.comparison.verdict() == Verdict::undecided) {
      trial.reason = paired.comparison.describe();
      inconclusive_ = true;
    }
  }

  double time_for_one_candidate() const {
    const auto waiting = std::ranges::count_if(queue_, [&](auto& entry) {
      return entry.turn != Turn::retry && reason_to_skip(*entry.candidate).empty();
    });
    return time_for_candidates() / static_cast<double>(1 + waiting);
  }

  Experiment::PairedTiming compare(const Settings& reference, const Settings& candidate,
                                   double seconds) {
    auto paired = experiment_.compare(reference, candidate, seconds);
    if (reference == space_.baseline) {
      baseline_seconds_.insert(baseline_seconds_.end(), paired.reference_seconds.begin(),
                               paired.reference_seconds.end());
    }
    return paired;
  }

  /// The first win was picked from many tries, so it may be luck. A leader that fails here gives
  /// way to the one before it.
  void confirm() {
    experiment_.set_deadline(budget_);
    while (leaders_.size() > 1) {
      auto& trial = report_.trials[leaders_.back()];
      record_failure(trial, [&] {
        show_progress("the leader against the baseline", 0);
        const auto paired = compare(space_.baseline, trial.config, budget_ - experiment_.elapsed());
        trial.speedup = paired.comparison.speedup();
        if (!paired.comparison.wins()) {
          throw TrialError(Status::unconfirmed, "measured again: " + paired.comparison.describe());
        }
      });
      if (trial.status == Status::faster) {
        return;
      }
      leaders_.pop_back();
    }
  }

  void show_progress(const std::string& label, double expected_seconds) const {
    if (experiment_.elapsed() + expected_seconds > kQuietSeconds) {
      log_.info(fmt::format("autotune: {:.0f} of {:.0f} s, best {:.2f}x, trying {}",
                            experiment_.elapsed(), budget_, leader().speedup.value_or(1), label));
    }
  }

  Report finish() {
    std::erase_if(queue_, [](auto& entry) { return entry.turn == Turn::retry; });
    for (const auto& entry : queue_) {
      Trial unreached{
          .label = entry.candidate->label, .config = leader().config, .reason = "Ctrl-C"};
      entry.candidate->change(unreached.config);
      report_.trials.push_back(std::move(unreached));
    }
    for (auto& trial : report_.trials) {
      if (trial.speedup && !baseline_seconds_.empty()) {
        trial.ms_per_step = 1000 * median(baseline_seconds_) / *trial.speedup;
      }
    }
    if (lacked_time_ && experiment_.elapsed() > kQuietSeconds) {
      log_.info(
          fmt::format("autotune: {:g} s are too few to try everything at this step's length. Give "
                      "it \"balanced\", \"max\" or more seconds",
                      budget_));
    }
    report_.winner = leaders_.back();
    report_.config = leader().config;
    report_.search_seconds = experiment_.elapsed();
    return std::move(report_);
  }

  const SearchSpace& space_;
  double budget_;
  const Log& log_;
  Experiment experiment_;
  ParityCheck parity_;
  std::deque<Entry> queue_;
  Report report_;
  std::vector<std::size_t> leaders_ = {0};
  std::vector<double> baseline_seconds_;
  double data_share_ = 0;
  bool lacked_time_ = false;
  bool inconclusive_ = false;  ///< Whether the last trial ran out of rounds without a verdict.
};

}  // namespace

Report search_step(Subject& subject, const SearchSpace& space, Budget budget, const Log& log,
                   Clock clock) {
  return StepSearch(subject, space, budget, log, std::move(clock)).run();
}

}  // namespace autotrainer
