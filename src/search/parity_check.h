#pragma once

#include <map>
#include <utility>

#include "autotrainer/plan/candidates.h"
#include "autotrainer/search/experiment.h"

namespace autotrainer {

/// Decides whether a candidate computes what the baseline computes.
class ParityCheck {
 public:
  ParityCheck(Experiment& experiment, const SearchSpace& space)
      : experiment_(experiment), space_(space) {}

  /// Returns the baseline's fingerprint, which is computed once for each kind of probe.
  const Fingerprint& reference(const Probe& probe = {});

  /// Throws a TrialError unless `settings`, which gave `fingerprint`, agree with the baseline.
  void check(const Settings& settings, const Fingerprint& fingerprint);

  /// Throws a TrialError unless the baseline gives its first fingerprint again.
  void check_that_baseline_repeats();

 private:
  /// Returns how the fingerprint disagrees with the baseline's, or an empty string if it agrees.
  std::string objection(const Settings& settings, const Fingerprint& fingerprint, Probe probe);

  Experiment& experiment_;
  const SearchSpace& space_;
  std::map<std::pair<bool, double>, Fingerprint> references_;
};

}  // namespace autotrainer
