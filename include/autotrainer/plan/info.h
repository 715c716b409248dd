#pragma once

#include <string>

#include "autotrainer/system/job.h"
#include "autotrainer/system/machine.h"

namespace autotrainer {

/// The job and this rank's resources, as `label : value` lines. Outside any job, it is the one that
/// `run` would start.
std::string info_text(const Machine& machine, const Job& job);
std::string info_json(const Machine& machine, const Job& job);

}  // namespace autotrainer
