// Alternates a candidate with its reference, and decides after each round whether to go on.

#include "search/tuner/candidate_trial.h"

#include <algorithm>
#include <cmath>

namespace autotrainer {
namespace {

constexpr int kRoundsOfFirstLook = 6;

/// The mean log ratio of some rounds, and its uncertainty.
class Estimate {
 public:
  explicit Estimate(std::vector<double> ratios) : rounds_(static_cast<double>(ratios.size())) {
    // A pause of the script's gives one wild ratio, so all are pulled in to where most of them lie.
    std::ranges::sort(ratios);
    const auto wild = ratios.size() / 5;
    const double low = ratios[wild];
    const double high = ratios[ratios.size() - 1 - wild];
    double sum = 0;
    double squares = 0;
    for (const double ratio : ratios) {
      const double tamed = std::clamp(ratio, low, high);
      sum += tamed;
      squares += tamed * tamed;
    }
    const double deviations = std::max(0.0, squares - (sum * sum / rounds_));
    // This is the error of a trimmed mean, as Tukey and McLaughlin give it.
    kept_ = rounds_ - (2 * static_cast<double>(wild));
    mean_ = (sum - (static_cast<double>(wild) * (low + high))) / kept_;
    error_ = std::sqrt(deviations / std::max(1.0, kept_ * (kept_ - 1)));
  }

  /// Returns the speedup that lies `z` normal deviations from the estimate, allowing for how little
  /// few rounds say about their own noise.
  double bound(double z) const {
    const double freedom = std::max(1.0, kept_ - 1);
    const double widening =
        1 + ((1 + (z * z)) / (4 * freedom)) + (std::pow(std::abs(z), 3) / (6 * freedom * freedom));
    return std::exp(mean_ + (z * widening * error_));
  }

 private:
  double rounds_;
  double kept_ = 0;
  double mean_ = 0;
  double error_ = 0;
};

double worst_of(const Comparison& comparison) {
  return std::exp(std::ranges::min(comparison.log_ratios()));
}

bool is_hopeless(const Comparison& comparison, const Prior& prior) {
  const double best = std::exp(std::ranges::max(comparison.log_ratios()));
  if (prior.is_safe_bet && comparison.rounds() < kRoundsOfFirstLook) {
    return false;  // A few slow rounds are more likely noise.
  }
  if (comparison.rounds() < 3) {
    // One slow round may be a pause of the script's, so it decides only if another would cost much.
    return comparison.rounds() == 1 ? best < 0.7 && prior.risk > 0.5 : best < 0.8;
  }
  return Estimate(comparison.log_ratios()).bound(2.2) < kLeastSpeedup;
}

/// Each look is another chance to win by luck, so all but the last need a wide margin.
bool is_proven(const Comparison& comparison, bool is_last) {
  return comparison.rounds() >= (is_last ? 3 : 4) && comparison.speedup() > kLeastSpeedup &&
         Estimate(comparison.log_ratios()).bound(is_last ? -2.9 : -3.9) > 1;
}

RoundOutcome first_look(const Comparison& comparison) {
  if ((comparison.rounds() > 1 && worst_of(comparison) > 1.15) || comparison.wins()) {
    return RoundOutcome::leads;
  }
  if (comparison.rounds() < kRoundsOfFirstLook) {
    return RoundOutcome::go_on;
  }
  return comparison.speedup() > 1.05 ? RoundOutcome::leads : RoundOutcome::postponed;
}

}  // namespace

bool CandidateTrial::add(const Sample& sample) {
  if (turns.warm_up_left > 0) {
    --turns.warm_up_left;
    return false;
  }
  timings.add(turns.is_candidates(), sample);
  if (++turns.samples < turns.block_size) {
    return false;
  }
  turns.samples = 0;
  if (++turns.blocks % 2 == 1) {  // The other side's turn begins.
    // A check has run a model's new path already. Any other path sets itself up in its first use.
    const bool is_cold = uses == 0 && (!is_checked || candidate.part != Part::model);
    turns.warm_up_left = std::max(turns.warm_up, is_cold && turns.blocks == 1 ? 1 : 0);
    return false;
  }
  timings.end_round(candidate.site == SiteKind::loader);
  return true;
}

RoundOutcome CandidateTrial::outcome(int most_rounds, bool is_last) const {
  const auto& comparison = timings.comparison();
  const int rounds = comparison.rounds();
  // Steps that are never alike give rounds without a ratio.
  is_last |= rounds >= most_rounds || turns.blocks >= 8 * most_rounds;
  if (rounds > 0) {
    const bool is_obvious =
        is_timed_alone() && rounds > 1 && worst_of(comparison) > 1.3 + (1.5 / rounds);
    if (is_obvious || is_proven(comparison, is_last)) {
      return RoundOutcome::wins;
    }
    if (is_hopeless(comparison, candidate.prior)) {
      return RoundOutcome::loses;
    }
  }
  if (is_last) {
    return RoundOutcome::undecided;
  }
  return rounds == 0 || has_had_first_look || is_timed_alone() ? RoundOutcome::go_on
                                                               : first_look(comparison);
}

}  // namespace autotrainer
