// Estimates a speedup and its noise from paired timings, and decides when to stop timing.

#include "autotrainer/base/statistics.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/format.h"

namespace autotrainer {

double median(std::vector<double> values) {
  if (values.empty()) {
    return 0;
  }
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

void Comparison::add(double reference_seconds, double candidate_seconds) {
  constexpr double kClockTick = 1e-12;
  log_ratios_.push_back(
      std::log((reference_seconds + kClockTick) / (candidate_seconds + kClockTick)));
}

double Comparison::speedup() const { return std::exp(median(log_ratios_)); }

double Comparison::noise() const {
  const double count = rounds();
  if (count < 3) {
    return std::numeric_limits<double>::infinity();
  }
  const double centre = median(log_ratios_);
  std::vector<double> distances;
  distances.reserve(log_ratios_.size());
  for (const double value : log_ratios_) {
    distances.push_back(std::abs(value - centre));
  }
  // With few rounds the median distance is often near zero by luck, so the largest counts too.
  // With many it must not, or one stall would hide a gain for good.
  constexpr double kFewRounds = 16;
  const double largest = count <= kFewRounds ? std::ranges::max(distances) : 0;
  const double spread = std::max(1.4826 * median(distances), largest / 3);
  const double student_t = 2 + (2.5 / (count - 1));
  constexpr double kMedianOverMean = 1.25;  // A median scatters this much more than a mean.
  return std::expm1(student_t * kMedianOverMean * spread / std::sqrt(count));
}

bool Comparison::wins() const { return speedup() > std::max(kLeastSpeedup, 1 + noise()); }

std::string Comparison::describe() const {
  const auto change = fmt::format("{:+.1f}%", 100 * (speedup() - 1));
  return std::isinf(noise()) ? change
                             : fmt::format("{} with {:.1f}% of noise", change, 100 * noise());
}

Verdict Comparison::verdict() const {
  if (log_ratios_.empty()) {
    return Verdict::undecided;
  }
  const double best = std::exp(std::ranges::max(log_ratios_));
  const bool hopeless = best < (rounds() == 1 ? 0.6 : 0.9);
  if (hopeless || speedup() * (1 + noise()) < kLeastSpeedup) {
    return Verdict::not_faster;
  }
  // Each check is another chance to win by luck, so stopping early needs a wider margin.
  const bool clear = rounds() >= 4 && speedup() > kLeastSpeedup + noise();
  return clear ? Verdict::faster : Verdict::undecided;
}

}  // namespace autotrainer
