#pragma once

#include <functional>
#include <map>
#include <optional>
#include <utility>

#include "autotrainer/plan/candidates.h"
#include "autotrainer/search/experiment.h"

namespace autotrainer {

/// Decides whether a candidate computes what the baseline computes.
class ParityCheck {
 public:
  /// Runs one forward and backward pass under some settings, and undoes it.
  using RunProbe = std::function<Fingerprint(const Settings&, const Probe&)>;

  ParityCheck(RunProbe probe, const SearchSpace& space) : probe_(std::move(probe)), space_(space) {}
  ParityCheck(Experiment& experiment, const SearchSpace& space)
      : ParityCheck([&](auto& settings, auto& probe) { return experiment.probe(settings, probe); },
                    space) {}

  /// Returns the baseline's fingerprint, which is computed once for each kind of probe.
  const Fingerprint& reference(const Probe& probe = {});

  /// Throws a TrialError unless `settings`, which gave `fingerprint`, agree with the baseline.
  void check(const Settings& settings, const Fingerprint& fingerprint);

  /// Returns the tolerance of the last check, which the model's sensitivity may have widened.
  const std::optional<Tolerance>& last_tolerance() const { return last_tolerance_; }

  /// Throws a TrialError unless the baseline gives its first fingerprint again.
  void check_that_baseline_repeats();

 private:
  /// Returns how the fingerprint disagrees with the baseline's, or an empty string if it agrees.
  std::string objection(const Settings& settings, const Fingerprint& fingerprint, Probe probe);

  RunProbe probe_;
  const SearchSpace& space_;
  std::optional<Tolerance> last_tolerance_;
  std::map<std::pair<bool, double>, Fingerprint> references_;
};

}  // namespace autotrainer
