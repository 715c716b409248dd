// Feeds the tuner with rehearsed steps: it runs the checks and the blocks of steps that the tuner
// orders on a Subject, which undoes each of them.

#include "autotrainer/search/step_search.h"

#include <algorithm>
#include <limits>

#include "base/format.h"
#include "search/parity_check.h"
#include "search/tuner/tuner.h"

namespace autotrainer {
namespace {

constexpr double kBlockSeconds = 0.1;
constexpr double kQuietSeconds = 3;  // A search shorter than this shows no progress.
constexpr const char* kDoesNotRepeat = "the plain step does not repeat its own result";
constexpr double kMostNoise = 0.05;  // A timing that is undecided with more noise says nothing.
constexpr double kLargeGain = 1.2;   // Luck alone rarely makes a candidate lead by this much.
// The run that follows is taken to have 10,000 steps after the two minutes of `autotune=True`, and
// more after a larger budget. That decides whether a compile can pay back.
constexpr double kStepsPerBudgetSecond = 10'000.0 / 120;

class Rehearsal {
 public:
  Rehearsal(Subject& subject, const SearchSpace& space, Budget budget, const Log& log, Clock clock)
      : space_(space),
        budget_(budget.seconds()),
        log_(log),
        experiment_(subject, std::move(clock)),
        parity_(experiment_, space),
        tuner_(log, [this] { return experiment_.elapsed(); }, budget_) {}

  Report run() && {
    std::exception_ptr original;
    const auto error = experiment_.attempt([&] {
      try {
        search();
      } catch (const std::exception&) {
        original = std::current_exception();
        throw;
      }
    });
    if (error && error->status() != Status::interrupted) {
      std::rethrow_exception(original);
    }
    return finish(error.has_value());
  }

 private:
  const Site& site() const { return tuner_.sites().front(); }

  void search() {
    add_site(measure_baseline());
    check_that_baseline_repeats();
    experiment_.set_deadline(budget_);
    bool has_run_trials = false;
    for (tuner_.schedule(); tuner_.is_busy(); tuner_.schedule()) {
      has_run_trials = true;
      carry_out(site().orders());
    }
    if (has_run_trials) {
      check_that_baseline_repeats();
    }
  }

  Timing measure_baseline() {
    if (!parity_.reference().finite()) {
      throw std::runtime_error(
          "The loss or the gradients of the plain step are NaN or infinite, so nothing can be "
          "compared with it. Check the batch and the loss function.");
    }
    const auto calibrate = [&] {
      return experiment_.calibrate(space_.baseline, std::min(kBlockSeconds, budget_ / 200));
    };
    const auto timing = calibrate();
    // The first steps are often the slowest, and must not decide alone that nothing fits.
    const double left = budget_ - experiment_.elapsed();
    return 2 * experiment_.shortest_comparison() > left && left > budget_ / 2 ? calibrate()
                                                                              : timing;
  }

  void add_site(const Timing& timing) {
    auto space = space_;
    for (auto& candidate : space.candidates) {
      candidate.needs_check = true;
      // A subject times whole blocks of steps, and at most the updates in them.
      const bool is_untimed = candidate.part == Part::update && timing.update_share == 0;
      if (is_untimed || candidate.part == Part::data) {
        candidate.part = Part::step;
      } else if (candidate.part == Part::calls && !call_timer()) {
        candidate.part = Part::model;
      }
    }
    tuner_.add_site(Site::of("", SiteKind::process, std::move(space)));
    baseline_seconds_ = {timing.seconds_per_step};
    first_round_seconds_ = experiment_.shortest_comparison() / 3;
    round_seconds_.assign(3, first_round_seconds_);
    note_pace(timing, first_round_seconds_);
  }

  /// The median of the latest rounds counts, as one pause must not decide that nothing else fits.
  void note_pace(const Timing& timing, double round_seconds) {
    round_seconds_.erase(round_seconds_.begin());
    round_seconds_.push_back(round_seconds);
    tuner_.set_shares(0, 1, timing.data_share);
    tuner_.set_pace({.step_seconds = timing.seconds_per_step,
                     .model_share = 1 - timing.data_share - timing.update_share,
                     .remaining_steps = kStepsPerBudgetSecond * std::max(budget_, 120.0),
                     .operations = parity_.reference().operations,
                     .round_seconds = median(round_seconds_)});
  }

  /// Warns if the baseline no longer gives its first result. Trials have then changed state that
  /// the subject cannot restore, and no candidate can be compared with it.
  void check_that_baseline_repeats() {
    experiment_.set_deadline(std::numeric_limits<double>::infinity());
    const auto error = experiment_.attempt([&] { parity_.check_that_baseline_repeats(); });
    if (error && error->status() == Status::interrupted) {
      throw TrialError::interrupted();
    }
    if (error) {
      baseline_repeats_ = false;
      tuner_.rule_out(0, [](auto& t) { return t.turn == 0; }, {Status::skipped, kDoesNotRepeat});
      log_.warn(fmt::format(
          "the plain step does not repeat its result after the trials ({}). It has state or "
          "randomness that cannot be undone, and that keeps the trials' steps. Keep such state in "
          "a buffer, or leave out autotune",
          error->what()));
    }
  }

  void carry_out(const Orders& orders) {
    const double begin = experiment_.elapsed();
    const bool times_calls = !orders.timed_kernels.empty();
    const auto error = experiment_.attempt([&] {
      times_calls    ? time_calls(orders)
      : orders.check ? check(*orders.check)
                     : time(orders.settings);
    });
    if (error && times_calls) {
      const auto is_timed = [&](auto& trial) {
        return orders.timed_kernels.contains(trial.candidate.key);
      };
      tuner_.rule_out(0, is_timed, *error);
    } else if (orders.check && !times_calls) {
      tuner_.end_check(0, error, experiment_.elapsed() - begin);
    } else if (error) {
      tuner_.rule_out(0, &CandidateTrial::is_active, *error);
    }
    if (error && error->status() == Status::interrupted) {
      throw TrialError::interrupted();
    }
    has_overrun_ |= error && error->status() == Status::skipped;
  }

  void check(const Settings& settings) {
    const auto& candidate = site().active_trial()->candidate;
    if (experiment_.elapsed() + setup_seconds_of(candidate, tuner_.pace()) > kQuietSeconds) {
      log_.info(fmt::format("autotune: {:.0f} of {:.0f} s, best {:.2f}x, trying {}",
                            experiment_.elapsed(), budget_, report_of(tuner_, 0).speedup(),
                            candidate.label));
    }
    const auto fingerprint = experiment_.probe(settings);
    if (settings.compile != CompileMode::off) {
      experiment_.rehearse(site().settings(), settings);
    }
    parity_.check(settings, fingerprint);
  }

  /// Runs one step in which the kernels that are on trial run beside torch's.
  void time_calls(const Orders& orders) {
    auto settings = site().settings();
    for (const auto& key : orders.timed_kernels) {
      settings.set(key);
    }
    const auto calls = call_timer()(orders.timed_kernels,
                                    [&] { experiment_.time(settings, {.warmup = 0, .steps = 1}); });
    tuner_.add_calls(0, calls, tuner_.pace().step_seconds);
  }

  void time(const Settings& settings) {
    const double begin = experiment_.elapsed();
    const auto* trial = site().active_trial();
    const auto timing = experiment_.time(
        settings,
        experiment_.block_for(site().settings(trial, false), site().settings(trial, true)));
    const double step = timing.seconds_per_step;
    if (settings == space_.baseline) {
      baseline_seconds_.push_back(step);
    }
    if (settings == site().settings()) {
      note_pace(timing, 2 * (experiment_.elapsed() - begin));
    }
    const auto part = trial->candidate.part;
    const double of_model = std::max(0.0, 1 - timing.data_share - timing.update_share);
    const double of_part = part == Part::update ? timing.update_share : of_model;
    const double seconds = step * (part == Part::step ? 1 : of_part);
    tuner_.add_sample(0, part, settings, {.seconds = seconds, .other_seconds = step - seconds});
  }

  /// Counts of the trials without set-up, by how they ended.
  struct Tally {
    int offered = 0;
    int judged = 0;
    int drowned = 0;
    int without_time = 0;
    bool has_lost_gain = false;
  };

  Tally tally() const {
    Tally tally;
    for (const auto& trial : site().trials) {
      const bool is_cheap = trial.candidate.obstacle.empty() &&
                            trial.candidate.setup_seconds == 0 && !trial.calls.was_idle();
      const auto& comparison = trial.timings.comparison();
      const bool is_open = !trial.is_on && trial.status != Status::not_faster;
      const bool is_drowned = trial.gain && is_open && comparison.noise() > kMostNoise;
      const bool is_waiting = trial.stage == CandidateTrial::Stage::waiting && !trial.gain;
      const bool lacks_wait = trial.candidate.needs_data_wait && site().data_share < 0.03;
      tally.offered += is_cheap && !(is_waiting && lacks_wait) ? 1 : 0;
      tally.judged += trial.gain && !is_drowned ? 1 : 0;
      tally.drowned += is_drowned ? 1 : 0;
      tally.without_time += is_cheap && is_waiting && !lacks_wait ? 1 : 0;
      tally.has_lost_gain |= is_open && trial.gain && trial.gain->of_step > kLargeGain;
    }
    tally.without_time += has_overrun_ ? 1 : 0;
    return tally;
  }

  /// Returns why the result says too little to be cached, or an empty string.
  std::string doubt(const Tally& tally, bool has_winner) const {
    if (!baseline_repeats_) {
      return kDoesNotRepeat;
    }
    if (tally.judged == 0 && tally.without_time > 0) {
      return "there was time to judge no candidate";
    }
    if (tally.drowned >= std::max(1, tally.judged) && !has_winner) {
      return "noise drowned most timings";
    }
    if (tally.judged == 0 && tally.offered > 0) {
      return "no candidate could be timed";  // Another job may have filled the memory.
    }
    if (tally.without_time > 0 && 16 * tally.offered * first_round_seconds_ < budget_) {
      return "steps became much slower during the search";
    }
    return tally.has_lost_gain && !has_winner ? "a gain could not be confirmed" : "";
  }

  void comment_on_time(const Tally& tally) const {
    if (experiment_.elapsed() <= kQuietSeconds) {
      return;
    }
    if (tally.without_time > 0) {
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

  Report finish(bool is_interrupted) {
    if (tuner_.sites().empty()) {  // Ctrl-C came while the baseline was measured.
      tuner_.add_site(Site::of("", SiteKind::process, space_));
    }
    if (is_interrupted) {
      tuner_.rule_out(0, [](auto& t) { return !t.gain; }, {Status::skipped, "Ctrl-C"});
    }
    const auto counts = tally();
    comment_on_time(counts);
    auto report = report_of(tuner_, median(baseline_seconds_));
    report.interrupted = is_interrupted;
    report.partial =
        counts.without_time > 0 || counts.has_lost_gain || counts.drowned > counts.judged;
    report.doubt = doubt(counts, report.winner != 0);
    report.search_seconds = experiment_.elapsed();
    return report;
  }

  const SearchSpace& space_;
  double budget_;
  const Log& log_;
  Experiment experiment_;
  ParityCheck parity_;
  Tuner tuner_;
  std::vector<double> baseline_seconds_;
  std::vector<double> round_seconds_;
  double first_round_seconds_ = 0;
  bool baseline_repeats_ = true;
  bool has_overrun_ = false;  ///< Whether the budget ended in the middle of a trial.
};

}  // namespace

Report search_step(Subject& subject, const SearchSpace& space, Budget budget, const Log& log,
                   Clock clock) {
  return Rehearsal(subject, space, budget, log, std::move(clock)).run();
}

}  // namespace autotrainer
