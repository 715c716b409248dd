#pragma once

// Formats the description of the job and the machine that `autotrainer info` prints.

#include <string>

#include "autotrainer/system/job.h"
#include "autotrainer/system/machine.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// Returns the job and this rank's resources, as `label : value` lines. Outside any job, it
/// describes the job that `autotrainer run` would start.
std::string info_text(const Machine& machine, const Job& job);
std::string info_json(const Machine& machine, const Job& job);

}  // namespace autotrainer
#pragma GCC visibility pop
