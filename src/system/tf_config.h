#pragma once

#include <string>

#include "autotrainer/system/job.h"

namespace autotrainer {

/// TensorFlow's TF_CONFIG for this rank: a worker for each task, on the ports after the master's.
/// Throws for several nodes without srun, whose hosts are unknown.
std::string tf_config(const Job& job, const Environment& environment = Environment::current());

}  // namespace autotrainer
