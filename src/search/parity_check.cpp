// Checks that a candidate computes what the baseline computes, allowing for the model's sensitivity
// to rounding and for dropout.

#include "search/parity_check.h"

namespace autotrainer {

const Fingerprint& ParityCheck::reference(const Probe& probe) {
  const std::pair key(probe.without_dropout, probe.weight_noise);
  if (!references_.contains(key)) {
    references_.emplace(key, probe_(space_.baseline, probe));
  }
  return references_.at(key);
}

std::string ParityCheck::objection(const Settings& settings, const Fingerprint& fingerprint,
                                   Probe probe) {
  if (!fingerprint.finite()) {
    throw TrialError(Status::non_finite, "its loss or gradients are NaN or infinite");
  }
  const auto& expected = reference(probe);
  const auto found = deviation(fingerprint, expected);
  auto tolerance = tolerance_of(settings, space_);
  if (!tolerance.accepts(found)) {
    probe.weight_noise = tolerance.rounding;
    if (const auto& perturbed = reference(probe); perturbed.finite()) {
      tolerance = tolerance.widened_by(deviation(perturbed, expected));
    }
  }
  last_tolerance_ = tolerance;
  return tolerance.accepts(found) ? "" : tolerance.explain(found);
}

void ParityCheck::check(const Settings& settings, const Fingerprint& fingerprint) {
  auto reason = objection(settings, fingerprint, {});
  // Another layout or type assigns the same random numbers to other elements. That is no fault, so
  // the check is repeated without dropout.
  if (!reason.empty() && reference().drew_random_numbers) {
    const Probe quiet{.without_dropout = true};
    reason = objection(settings, probe_(settings, quiet), quiet);
  }
  if (!reason.empty()) {
    throw TrialError(Status::mismatch, reason);
  }
}

void ParityCheck::check_that_baseline_repeats() {
  // The weights are the same, so their rounding excuses nothing and the bounds are not widened.
  const auto found = deviation(probe_(space_.baseline, {}), reference());
  if (const auto tolerance = tolerance_of(space_.baseline, space_); !tolerance.accepts(found)) {
    throw TrialError(Status::mismatch, tolerance.explain(found));
  }
}

}  // namespace autotrainer
