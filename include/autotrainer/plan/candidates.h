#pragma once

#include <functional>
#include <string>
#include <vector>

#include "autotrainer/plan/traits.h"
#include "autotrainer/system/job.h"
#include "autotrainer/system/machine.h"

namespace autotrainer {

/// One change that the search may try on top of its leader.
struct Candidate {
  std::string label;
  std::function<void(Settings&)> change;
  std::string obstacle = {};     ///< Why it is listed but not tried.
  double setup_seconds = 0;      ///< Expected before its first step.
  bool needs_data_wait = false;  ///< It can only shorten the wait for data.
};

struct SearchSpace {
  Settings baseline = {};
  std::vector<Candidate> candidates = {};  ///< Cheapest first.
  Precision weights = Precision::fp32;
  bool tf32_convolutions = false;  ///< cuDNN's default, so the baseline has them too.
  std::string hardware = {};       ///< Equal where results carry over.
};

/// A pure function of its arguments.
SearchSpace search_space(const Machine& machine, const Job& job, const Traits& traits,
                         const Request& request);

}  // namespace autotrainer
