// Times a training step under different settings: it calibrates the number of steps, alternates
// reference and candidate, and enforces the deadline.

#include "autotrainer/search/experiment.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "base/errors.h"
#include "base/text.h"
#include "system/interrupt.h"

namespace autotrainer {
namespace {

constexpr int kLeastRounds = 3;
constexpr int kCheapRounds = 8;
constexpr double kCheapSeconds = 2;
constexpr int kMostRounds = 16;

}  // namespace

TrialError TrialError::from_message(const std::string& message) {
  return {is_out_of_memory(message) ? Status::out_of_memory : Status::failed, first_line(message)};
}

TrialError TrialError::out_of_time() {
  return {Status::skipped, "it did not finish within the budget"};
}

TrialError TrialError::interrupted() { return {Status::interrupted, "Ctrl-C"}; }

TrialError Subject::explain(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const TrialError& known) {
    return known;
  } catch (const std::exception& other) {
    return TrialError::from_message(other.what());
  }
}

Experiment::Experiment(Subject& subject, Clock clock)
    : subject_(subject),
      clock_(std::move(clock)),
      start_(clock_()),
      deadline_(std::numeric_limits<double>::infinity()) {}

std::optional<TrialError> Experiment::attempt(const std::function<void()>& work) {
  try {
    work();
    return std::nullopt;
  } catch (const std::exception&) {
    return subject_.explain(std::current_exception());
  }
}

void Experiment::check_limits() const {
  if (InterruptGuard::interrupted()) {
    throw TrialError::interrupted();
  }
  if (elapsed() >= deadline_) {
    throw TrialError::out_of_time();
  }
}

void Experiment::run(const Settings& settings, const std::function<void()>& work) {
  check_limits();
  try {
    subject_.apply(settings, deadline_ - elapsed());
    work();
  } catch (const std::exception&) {
    subject_.undo();
    throw;
  }
  subject_.undo();
}

Fingerprint Experiment::probe(const Settings& settings, const Probe& probe) {
  Fingerprint fingerprint;
  run(settings, [&] { fingerprint = subject_.probe(probe); });
  return fingerprint;
}

Timing Experiment::time_steps(int steps) {
  const double begin = clock_();
  const double waited = subject_.advance(steps);
  const double seconds = std::max(clock_() - begin, 1e-9);
  return subject_.assess({.seconds_per_step = seconds / steps, .data_share = waited / seconds});
}

Timing Experiment::time(const Settings& settings, const Block& block) {
  Timing timing;
  run(settings, [&] {
    subject_.advance(block.warmup);
    check_limits();
    timing = time_steps(block.steps);
  });
  return timing;
}

Experiment::Block Experiment::block_for(const Settings& a, const Settings& b) const {
  constexpr int kStepsBeforeReplay = 4;
  Block block{.warmup = 1 + (steps_ / 8), .steps = steps_};
  for (const auto* settings : {&a, &b}) {
    // Workers fill their queues while they start, and then deliver in bursts.
    const int workers = settings->loader.workers;
    block.warmup = std::max({block.warmup, 1 + (workers * settings->loader.prefetch),
                             settings->uses_cuda_graphs() ? 1 + kStepsBeforeReplay : 1});
    block.steps = std::max(block.steps, 2 * workers);
  }
  return block;
}

Timing Experiment::calibrate(const Settings& settings, double block_seconds, int most_steps) {
  Timing timing;
  const double begin = clock_();
  double discarded = 0;  // The time of the blocks that were too short, which no timing repeats.
  run(settings, [&] {
    subject_.advance(block_for(settings, settings).warmup);
    const double warmed = clock_();
    timing = time_steps(steps_);
    while (timing.seconds_per_step * steps_ < block_seconds / 2 && steps_ < most_steps) {
      const double fitting = std::ceil(block_seconds / timing.seconds_per_step);
      steps_ = static_cast<int>(std::min({fitting, 8.0 * steps_, 1.0 * most_steps}));
      discarded = clock_() - warmed;
      timing = time_steps(steps_);
    }
  });
  block_cost_ = clock_() - begin - discarded;
  return timing;
}

void Experiment::rehearse(const Settings& reference, const Settings& candidate) {
  time(candidate, block_for(reference, candidate));
}

Experiment::PairedTiming Experiment::compare(const Settings& reference, const Settings& candidate,
                                             double seconds) {
  const auto block = block_for(reference, candidate);
  const double begin = elapsed();
  PairedTiming paired;
  auto& comparison = paired.comparison;
  // A verdict from few rounds is often luck, so it is accepted only where rounds are slow.
  const auto settled = [&] {
    const bool enough = comparison.rounds() >= kCheapRounds || elapsed() - begin >= kCheapSeconds;
    return enough && comparison.verdict() != Verdict::undecided;
  };
  while (!settled() && comparison.rounds() < kMostRounds) {
    // Whichever runs second finds warmer caches, so the two swap places each round.
    const bool swapped = comparison.rounds() % 2 == 1;
    auto first = time(swapped ? candidate : reference, block);
    auto second = time(swapped ? reference : candidate, block);
    if (swapped) {
      std::swap(first, second);
    }
    comparison.add(first.seconds_per_step, second.seconds_per_step);
    paired.reference_seconds.push_back(first.seconds_per_step);
    paired.candidate_data_share = second.data_share;
    const double round_cost = (elapsed() - begin) / comparison.rounds();
    const bool late = elapsed() + (1.5 * round_cost) > std::min(begin + seconds, deadline_);
    if (late && comparison.rounds() >= kLeastRounds) {
      break;
    }
  }
  return paired;
}

double Experiment::shortest_comparison() const { return 2 * kLeastRounds * block_cost_; }

}  // namespace autotrainer
