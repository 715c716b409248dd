// Searches for the fastest step: tries each candidate on top of the leader, which is the fastest
// trial so far, and confirms the last leader against the baseline.

#include "autotrainer/search/step_search.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <limits>
#include <set>

#include "base/format.h"
#include "base/text.h"
#include "search/parity_check.h"
#include "search/standings.h"

namespace autotrainer {
namespace {

constexpr double kBlockSeconds = 0.1;
constexpr double kQuietSeconds = 3;  // A search shorter than this shows no progress.
constexpr const char* kDoesNotRepeat = "the plain step does not repeat its own result";
constexpr double kMostNoise = 0.1;  // A timing that is undecided with more noise says nothing.
constexpr double kLargeGain = 1.2;  // Luck alone rarely makes a candidate win by this much.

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
        if (has_run_trials_) {
          check_that_baseline_repeats();
        }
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

  const Trial& leader() const { return report_.trials[standings_.leader()]; }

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
    operations_ = parity_.reference().operations;
    calibrate();
    // The first steps are often the slowest, and must not decide alone that nothing fits.
    if (comparison_seconds() > time_for_candidates() && experiment_.elapsed() < budget_ / 2) {
      calibrate();
    }
    check_that_baseline_repeats();
  }

  void calibrate() {
    const auto timing =
        experiment_.calibrate(space_.baseline, std::min(kBlockSeconds, budget_ / 200));
    baseline_seconds_ = {timing.seconds_per_step};
    data_share_ = timing.data_share;
  }

  /// Warns if the baseline no longer gives its first result. Trials have then changed state that
  /// the subject cannot restore, and no candidate can be compared with it.
  void check_that_baseline_repeats() {
    if (!baseline_repeats_) {
      return;
    }
    experiment_.set_deadline(std::numeric_limits<double>::infinity());
    const auto error = experiment_.attempt([&] { parity_.check_that_baseline_repeats(); });
    if (error && error->status() == Status::interrupted) {
      throw TrialError::interrupted();
    }
    if (error) {
      baseline_repeats_ = false;
      log_.warn(fmt::format(
          "the plain step does not repeat its result after the trials ({}). It has state or "
          "randomness that cannot be undone, and that keeps the trials' steps. Keep such state in "
          "a buffer, or leave out autotune",
          error->what()));
    }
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

  double comparison_seconds() const { return 1.2 * experiment_.shortest_comparison(); }

  double setup_seconds(const Candidate& candidate) const {
    return std::max(candidate.setup_seconds, candidate.seconds_per_operation * operations_);
  }

  double seconds_for(const Candidate& candidate) const {
    return setup_seconds(candidate) + comparison_seconds();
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
    if (!baseline_repeats_) {
      return kDoesNotRepeat;
    }
    if (lacks_data_wait(candidate)) {
      return fmt::format("only {:.1f}% of a step waits for data", 100 * data_share_);
    }
    if (lacks_time(candidate)) {
      // The two are rounded apart, so that they never read as equal.
      const double needed = std::ceil(10 * (seconds_for(candidate) + reserve())) / 10;
      const double left = std::floor(10 * std::max(0.0, budget_ - experiment_.elapsed())) / 10;
      return fmt::format(
          "trying and confirming it needs about {:.1f} s, and {:.1f} s of the budget were left",
          needed, left);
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
    if (lacks_time(candidate)) {
      note_lack_of_time(candidate);
    }
    report_.trials.push_back(std::move(trial));
    if (auto& listed = report_.trials.back(); listed.reason.empty()) {
      listed.label = join(differences(listed.config, space_.baseline), " + ");
      run_trial(candidate, listed);
    }
  }

  void note_lack_of_time(const Candidate& candidate) {
    any_lacked_time_ = true;
    lacked_time_ |= candidate.setup_seconds == 0;
  }

  void run_trial(const Candidate& candidate, Trial& trial) {
    has_run_trials_ = true;
    experiment_.set_deadline(budget_ - reserve());
    record_failure(trial, [&] {
      show_progress(candidate.label, setup_seconds(candidate));
      measure(candidate, trial);
    });
    if (trial.status == Status::skipped) {  // It ran out of time.
      note_lack_of_time(candidate);
      report_.partial = true;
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

  void measure(const Candidate& candidate, Trial& trial) {
    const auto& settings = trial.config;
    const double begin = experiment_.elapsed();
    const auto fingerprint = experiment_.probe(settings);
    if (settings.compile != CompileMode::off) {
      trial.compile_seconds = experiment_.elapsed() - begin;  // The rehearsal may be out of time.
      experiment_.rehearse(leader().config, settings);
      trial.compile_seconds = experiment_.elapsed() - begin;
    }
    parity_.check(settings, fingerprint);
    const auto paired = compare(leader().config, settings, time_for_one_candidate());
    const auto& comparison = paired.comparison;
    standings_.add(report_.trials.size() - 1, comparison.speedup(), comparison.wins());
    trial.status = comparison.wins() ? Status::faster : Status::not_faster;
    inconclusive_ = !comparison.wins() && comparison.verdict() == Verdict::undecided;
    if (comparison.wins()) {
      data_share_ = paired.candidate_data_share;
    } else if (inconclusive_ || comparison.speedup() > 1) {
      trial.reason = comparison.describe();
    }
    (inconclusive_ && comparison.noise() > kMostNoise ? noisy_ : judged_).insert(&candidate);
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
    // A step or a compile cannot be stopped. One that overran must not cost the gains before it.
    const double deadline = std::max(budget_, experiment_.elapsed() + reserve());
    experiment_.set_deadline(deadline);
    while (standings_.leader() != 0 && !confirm_leader(deadline)) {
    }
  }

  bool confirm_leader(double deadline) {
    auto& trial = report_.trials[standings_.leader()];
    Comparison again;
    const auto error = experiment_.attempt([&] {
      show_progress("the leader against the baseline", 0);
      again = compare(space_.baseline, trial.config, deadline - experiment_.elapsed()).comparison;
    });
    if (error && error->status() == Status::interrupted) {
      throw TrialError::interrupted();
    }
    if (!error && again.wins()) {
      standings_.confirm(again.speedup());
      return true;
    }
    const bool is_late = error && error->status() == Status::skipped;
    trial.status = error && !is_late ? error->status() : Status::unconfirmed;
    trial.reason = "measured again: " + (error ? error->what() : again.describe());
    lost_gain_ |= is_late || (!error && standings_.speedup(standings_.leader()) > kLargeGain);
    standings_.withdraw(error ? std::nullopt : std::optional(again.speedup()));
    return false;
  }

  void show_progress(const std::string& label, double expected_seconds) const {
    if (experiment_.elapsed() + expected_seconds > kQuietSeconds) {
      log_.info(fmt::format("autotune: {:.0f} of {:.0f} s, best {:.2f}x, trying {}",
                            experiment_.elapsed(), budget_,
                            standings_.speedup(standings_.leader()).value_or(1), label));
    }
  }

  /// Returns whether the budget is ample for all cheap candidates at the baseline's first pace.
  bool is_budget_ample() const {
    const auto cheap = std::ranges::count_if(space_.candidates, [](auto& candidate) {
      return candidate.obstacle.empty() && candidate.setup_seconds == 0;
    });
    return (3 * static_cast<double>(cheap) * comparison_seconds()) + reserve() < budget_;
  }

  bool is_mostly_noise() const {
    const auto drowned =
        std::ranges::count_if(noisy_, [&](auto* c) { return !judged_.contains(c); });
    return drowned > std::ssize(judged_);
  }

  std::string doubt() const {
    if (!baseline_repeats_) {
      return kDoesNotRepeat;
    }
    if (judged_.empty() && any_lacked_time_) {
      return "there was time to judge no candidate";
    }
    if (is_mostly_noise() && standings_.leader() == 0) {
      return "noise drowned most timings";
    }
    if (judged_.empty() && has_run_trials_ && standings_.leader() == 0) {
      return "no candidate could be timed";  // Another job may have filled the memory.
    }
    if (lacked_time_ && is_budget_ample()) {
      return "steps became much slower during the search";
    }
    return lost_gain_ && standings_.leader() == 0 ? "a gain could not be confirmed" : "";
  }

  void list_unreached() {
    std::erase_if(queue_, [](auto& entry) { return entry.turn == Turn::retry; });
    for (const auto& entry : queue_) {
      Trial unreached{
          .label = entry.candidate->label, .config = leader().config, .reason = "Ctrl-C"};
      entry.candidate->change(unreached.config);
      report_.trials.push_back(std::move(unreached));
    }
  }

  void write_standings() {
    for (std::size_t row = 0; row < report_.trials.size(); ++row) {
      auto& trial = report_.trials[row];
      standings_.qualify(row, trial.status, trial.reason);
      if (trial.status <= Status::unconfirmed) {  // The later statuses are failures.
        trial.speedup = standings_.speedup(row);
      }
      if (trial.speedup && !baseline_seconds_.empty()) {
        trial.ms_per_step = 1000 * median(baseline_seconds_) / *trial.speedup;
      }
    }
    report_.winner = standings_.leader();
    report_.config = leader().config;
  }

  void comment_on_time() const {
    if (experiment_.elapsed() <= kQuietSeconds) {
      return;
    }
    if (lacked_time_) {
      log_.info(
          fmt::format("autotune: {:g} s are too few to try everything at this step's length. Give "
                      "it \"balanced\", \"max\" or more seconds",
                      budget_));
    }
    if (experiment_.elapsed() > 1.1 * budget_) {
      log_.info(fmt::format(
          "autotune: the search took {:.0f} s of {:g}, as a step or a compile is never cut short",
          experiment_.elapsed(), budget_));
    }
  }

  Report finish() {
    list_unreached();
    write_standings();
    comment_on_time();
    report_.partial |= lacked_time_ || lost_gain_ || is_mostly_noise();
    report_.doubt = doubt();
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
  Standings standings_;
  std::set<const Candidate*> judged_;  ///< The candidates whose timing gave a usable result.
  std::set<const Candidate*> noisy_;   ///< Those with a timing that noise left undecided.
  std::vector<double> baseline_seconds_;
  double data_share_ = 0;
  int operations_ = 0;
  bool baseline_repeats_ = true;
  bool has_run_trials_ = false;
  bool any_lacked_time_ = false;
  bool lacked_time_ = false;   ///< Whether time kept a candidate without set-up from being judged.
  bool lost_gain_ = false;     ///< Whether a leader fell for lack of time, or from a large gain.
  bool inconclusive_ = false;  ///< Whether the last trial ran out of rounds without a verdict.
};

}  // namespace

Report search_step(Subject& subject, const SearchSpace& space, Budget budget, const Log& log,
                   Clock clock) {
  return StepSearch(subject, space, budget, log, std::move(clock)).run();
}

}  // namespace autotrainer
