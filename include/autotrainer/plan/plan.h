#pragma once

#include <string>
#include <vector>

#include "autotrainer/base/finding.h"
#include "autotrainer/base/log.h"
#include "autotrainer/plan/resources.h"
#include "autotrainer/plan/traits.h"

namespace autotrainer {

struct Choice {
  std::string what;
  std::string reason;
};

/// What fixed rules make of a request. With `autotune`, they leave the settings to the search.
struct Plan {
  std::string device = {};
  Settings settings = {};
  bool grow_batch = false;
  std::vector<Choice> choices = {};
  std::vector<Finding> notes = {};  ///< Options that were ignored, and limits that were met.
  std::string summary = {};         ///< One line that names every choice.
};

/// Throws for a request that contradicts itself or that this job cannot serve.
void validate(const Job& job, const Request& request);

/// A pure function of its arguments.
Plan plan(const Machine& machine, const Job& job, const Traits& traits, const Request& request);

/// The notes and the summary; at the debug level, each choice with its reason.
void announce(const Plan& plan, const Log& log);

/// bf16 from compute capability 8.0. Older GPUs only emulate it, and get fp16.
Precision half_precision_of(const Gpu& gpu);

}  // namespace autotrainer
