// Pairs the timings of a reference and a candidate, and turns each round into one ratio.

#include "search/tuner/paired_timings.h"

#include <cmath>

namespace autotrainer {

Gain gain_of(double speedup, double seconds, double other_seconds) {
  const double saved = seconds * (1 - (1 / speedup));
  const double step_after = other_seconds + (seconds / speedup);
  return {.of_part = speedup,
          .of_step = step_after > 0 ? 1 + (saved / step_after) : 1,
          .seconds = saved};
}

void PairedTimings::add(bool is_candidate, const Sample& sample) {
  auto& others = unpaired_[{!is_candidate, sample.kind}];
  if (others.empty()) {
    unpaired_[{is_candidate, sample.kind}].push_back({.sample = sample, .round = round_});
    return;
  }
  const auto other = others.back().sample;
  others.pop_back();
  pairs_.emplace_back(is_candidate ? other : sample, is_candidate ? sample : other);
}

void PairedTimings::end_round(bool by_mean) {
  constexpr int kRoundsOfDrift = 8;  // An older sample is of a machine in another state.
  ++round_;
  for (auto& [kind, waiting] : unpaired_) {
    std::erase_if(waiting, [&](auto& each) { return each.round + kRoundsOfDrift < round_; });
  }
  std::erase_if(unpaired_, [](auto& entry) { return entry.second.empty(); });
  if (pairs_.empty()) {
    return;
  }
  std::vector<double> log_ratios;
  std::vector<double> seconds;
  double reference_sum = 0;
  double candidate_sum = 0;
  for (const auto& [reference, candidate] : pairs_) {
    constexpr double kClockTick = 1e-9;
    const double scaled = (candidate.seconds * reference.work / candidate.work) + kClockTick;
    log_ratios.push_back(std::log((reference.seconds + kClockTick) / scaled));
    seconds.push_back(reference.seconds);
    reference_sum += reference.seconds + kClockTick;
    candidate_sum += scaled;
  }
  add_round(by_mean ? std::log(reference_sum / candidate_sum) : median(log_ratios));
  seconds_.push_back(by_mean ? reference_sum / static_cast<double>(pairs_.size())
                             : median(seconds));
  if (const double other = pairs_.back().first.other_seconds; std::isfinite(other)) {
    other_seconds_.push_back(other);
  }
  pairs_.clear();
}

void PairedTimings::add_round(double log_ratio) { comparison_.add(std::exp(log_ratio), 1); }

Gain PairedTimings::gain() const {
  const double other = other_seconds_.empty() ? HUGE_VAL : median(other_seconds_);
  return gain_of(comparison_.speedup(), median(seconds_), other);
}

}  // namespace autotrainer
