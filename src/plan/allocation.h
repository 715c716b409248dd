#pragma once

// Declares the checks that a SLURM job's tasks, GPUs, cores and nodes fit each other.

#include <optional>
#include <vector>

#include "autotrainer/base/finding.h"
#include "autotrainer/system/job.h"
#include "autotrainer/system/machine.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// Returns the mismatches between a SLURM job's tasks, GPUs and cores, or one passing finding if
/// there are none. The list is empty outside SLURM.
std::vector<Finding> check_allocation(const Machine& machine, const Job& job);

/// Returns a finding if the tasks and GPUs that SLURM granted on this node do not pair up.
std::optional<Finding> check_granted_gpus(const Machine& machine, const Job& job);

/// Returns a warning if training that starts now would leave nodes of the allocation unused.
std::optional<Finding> check_idle_nodes(const Job& job);

}  // namespace autotrainer
#pragma GCC visibility pop
