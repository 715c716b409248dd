#pragma once

// What a search may try: the candidates that the registered techniques offer for one step.

#include <functional>
#include <string>
#include <vector>

#include "autotrainer/plan/traits.h"
#include "autotrainer/system/job.h"
#include "autotrainer/system/machine.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// One change that the search may try on top of the fastest settings so far.
struct Candidate {
  std::string label;
  std::function<void(Settings&)> change;
  std::string obstacle = {};     ///< Why it is listed but not tried.
  double setup_seconds = 0;      ///< The time that it is expected to take before its first step.
  bool needs_data_wait = false;  ///< It can only shorten the wait for data.
  std::string key = {};          ///< The technique that offered it. `search_space` fills this in.
  /// The least set-up time for each operation of the step, which shows only once the step has run.
  double seconds_per_operation = 0;
};

struct SearchSpace {
  Settings baseline = {};
  std::vector<Candidate> candidates = {};  ///< The cheapest come first.
  Precision weights = Precision::fp32;
  bool tf32_convolutions = false;  ///< cuDNN's default, so the baseline has them too.
  std::string hardware = {};       ///< It is equal on machines that can share a cached result.
};

/// Collects the offers of all registered techniques. It probes nothing.
SearchSpace search_space(const Machine& machine, const Job& job, const Traits& traits,
                         const Request& request);

}  // namespace autotrainer
#pragma GCC visibility pop
