#pragma once

// Declares the description of a job's ranks that TensorFlow's distributed training reads.

#include <string>

#include "autotrainer/system/job.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// Returns TensorFlow's TF_CONFIG for this rank, with a worker for each task on the ports after the
/// master's. Throws for several nodes without srun, whose hosts are unknown.
std::string tf_config(const Job& job, const Environment& environment = Environment::current());

}  // namespace autotrainer
#pragma GCC visibility pop
