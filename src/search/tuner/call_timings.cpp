// Decides for each operator and size class whether a kernel is faster than torch's.

#include "search/tuner/call_timings.h"

#include <algorithm>

namespace autotrainer {
namespace {

/// Returns whether the middle half of the ratios shows a gain, or too little to be worth more
/// steps.
bool is_clear(std::vector<double> ratios) {
  std::ranges::sort(ratios);
  const auto wild = ratios.size() / 4;
  return ratios[wild] > 1.1 || ratios[ratios.size() - 1 - wild] < 1.1 || ratios.size() >= 16;
}

}  // namespace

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
    all += kind.stock_seconds;
    unclear += is_clear(kind.ratios) ? 0 : kind.stock_seconds;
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
