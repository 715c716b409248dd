#pragma once

#include <optional>
#include <vector>

#include "autotrainer/base/finding.h"
#include "autotrainer/system/job.h"
#include "autotrainer/system/machine.h"

namespace autotrainer {

/// Where a SLURM job's tasks, GPUs and cores do not fit each other; empty outside SLURM.
std::vector<Finding> check_allocation(const Machine& machine, const Job& job);

/// Under SLURM, a fault if this node's tasks and GPUs do not pair up.
std::optional<Finding> check_granted_gpus(const Machine& machine, const Job& job);

/// A warning if training that starts now would leave nodes of the allocation unused.
std::optional<Finding> check_idle_nodes(const Job& job);

}  // namespace autotrainer
