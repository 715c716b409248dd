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

  /// The baseline's own fingerprint; each kind is taken once.
  const Fingerprint& reference(const Probe& probe = {});

  /// Throws a TrialError unless `settings`, which gave `fingerprint`, agree with the baseline.
  void check(const Settings& settings, const Fingerprint& fingerprint);

 private:
  /// How the two disagree; empty if they do not.
  std::string objection(const Settings& settings, const Fingerprint& fingerprint, Probe probe);

  Experiment& experiment_;
  const SearchSpace& space_;
  std::map<std::pair<bool, double>, Fingerprint> references_;
};

}  // namespace autotrainer
