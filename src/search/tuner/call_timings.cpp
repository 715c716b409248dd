// Decides for each operator and size class whether a kernel is faster than torch's.

#include "search/tuner/call_timings.h"

#include <algorithm>

namespace autotrainer {

void CallTimings::add(const CallTiming& call) {
  auto& kind = kinds_[call.kind];
  if (call.own_seconds > 0 || kind.ratios.empty()) {
    kind.ratios.push_back(call.own_seconds > 0 ? call.stock_seconds / call.own_seconds : 1);
  }
  kind.stock_seconds += call.stock_seconds;
}

void CallTimings::end_step(double seconds) {
  ++steps_;
  step_seconds_.push_back(seconds);
}

bool CallTimings::is_decided() const {
  constexpr int kLeastSteps = 2;  // The results must agree on two batches.
  constexpr int kMostSteps = 6;
  double all = 0;
  double unclear = 0;
  for (const auto& [name, kind] : kinds_) {
    const auto [worst, best] = std::ranges::minmax(kind.ratios);
    all += kind.stock_seconds;
    unclear += worst > 1.1 || best < 1 || kind.ratios.size() >= 16 ? 0 : kind.stock_seconds;
  }
  return steps_ >= kMostSteps || (steps_ >= kLeastSteps && unclear <= all / 4);
}

std::set<std::string, std::less<>> CallTimings::refused() const {
  std::set<std::string, std::less<>> names;
  for (const auto& [name, kind] : kinds_) {
    if (!kind.wins()) {
      names.insert(name);
    }
  }
  return names;
}

Gain CallTimings::gain() const {
  double stock = 0;
  double own = 0;
  for (const auto& [name, kind] : kinds_) {
    stock += kind.wins() ? kind.stock_seconds / steps_ : 0;
    own += kind.wins() ? kind.stock_seconds / steps_ / median(kind.ratios) : 0;
  }
  return own > 0 ? gain_of(stock / own, stock, std::max(0.0, median(step_seconds_) - stock))
                 : Gain{};
}

}  // namespace autotrainer
