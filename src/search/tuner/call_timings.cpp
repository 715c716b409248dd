// Decides for each operator and size class whether a kernel is faster than torch's.

#include "search/tuner/call_timings.h"

#include <algorithm>

namespace autotrainer {

CallTimer& call_timer() {
  static CallTimer timer;
  return timer;
}

/// Our kernel runs first, on colder caches and often on fresh memory. So a clear win counts at
/// once, and a loss or a small gain only after a second step.
std::optional<bool> CallTimings::Kind::verdict() const {
  auto sorted = ratios;
  std::ranges::sort(sorted);
  const auto wild = sorted.size() / 4;
  if (sorted[wild] > (sorted.size() > 1 ? 1.1 : 1.25)) {
    return true;
  }
  const bool is_small = last_step > first_step && sorted[sorted.size() - 1 - wild] < 1.1;
  return is_small ? std::optional(median(ratios) > kLeastSpeedup) : std::nullopt;
}

void CallTimings::add(const CallTiming& call) {
  auto& kind = kinds_.try_emplace(call.kind, Kind{.first_step = steps_}).first->second;
  if (call.own_seconds > 0 || kind.ratios.empty()) {
    kind.ratios.push_back(call.own_seconds > 0 ? call.stock_seconds / call.own_seconds : 1);
  }
  kind.stock_seconds += call.stock_seconds;
  kind.last_step = steps_;
}

void CallTimings::end_step(double seconds) {
  constexpr int kLeastSteps = 2;  // Some calls come only with the second batch.
  constexpr int kMostSteps = 5;
  constexpr double kNegligibleShare = 0.01;
  double open = 0;
  for (const auto& [name, kind] : kinds_) {
    if (const auto verdict = kind.verdict()) {
      choices_.try_emplace(name, *verdict);
    }
    open += choices_.contains(name) ? 0 : kind.seconds_in_step();
  }
  ++steps_;
  step_seconds_.push_back(seconds);
  const auto steps = std::ssize(step_seconds_);
  if (steps >= kMostSteps || (steps >= kLeastSteps && open <= kNegligibleShare * seconds)) {
    decide_the_rest();
  }
}

void CallTimings::decide_the_rest() {
  std::map<std::string, double> saved_by_family;
  for (const auto& [name, kind] : kinds_) {
    const double ratio = median(kind.ratios);
    choices_.try_emplace(name, ratio > kLeastSpeedup);
    saved_by_family[name.substr(0, name.find(kEndOfFamily))] +=
        kind.seconds_in_step() * (1 - (kLeastSpeedup / ratio));
  }
  for (const auto& [family, saved] : saved_by_family) {
    choices_[family] = saved > 0;
  }
  is_decided_ = true;
}

void CallTimings::reopen() {
  step_seconds_.clear();
  is_decided_ = false;
}

Gain CallTimings::gain(double saved_by_others) const {
  double stock = 0;
  double own = 0;
  for (const auto& [name, kind] : kinds_) {
    if (choices_.at(name)) {
      stock += kind.seconds_in_step();
      own += kind.seconds_in_step() / median(kind.ratios);
    }
  }
  // Only in the first step has torch served every call.
  const double rest = step_seconds_.front() - stock - saved_by_others;
  return own > 0 ? gain_of(stock / own, stock, std::max(0.0, rest)) : Gain{};
}

}  // namespace autotrainer
