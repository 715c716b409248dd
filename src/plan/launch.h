#pragma once

// Declares the planning of a launch: how many workers to start, and the cores and environment
// variables of each.

#include <optional>
#include <string>
#include <vector>

#include "autotrainer/base/finding.h"
#include "autotrainer/system/job.h"
#include "autotrainer/system/machine.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// Divides the cores among `ranks` workers. Each gets whole cores of its own, near its GPU where
/// there are enough. The lists are empty when there are fewer cores than ranks.
std::vector<Cpus> share_cores(const Machine& machine, int ranks);

struct LaunchOptions {
  std::optional<int> nproc = {};  ///< The number of workers; by default, one for each GPU.
  /// Whether to make each worker's GPU its "cuda:0", for a script that was written for one GPU. A
  /// script that picks its GPU by LOCAL_RANK needs this off.
  bool own_gpu_first = false;
};

struct Worker {
  Variables variables = {};  ///< The variables to set on top of the launcher's own.
  Cpus cpus = {};            ///< The CPUs to bind the worker to; empty for no binding.
  /// Whether the worker starts with SIGUSR1 ignored. SLURM warns of the time limit with that
  /// signal, which would kill a program that has no handler.
  bool survives_warning = false;
};

struct LaunchPlan {
  /// The workers to start. A single one replaces the launcher's process.
  std::vector<Worker> workers = {};
  std::vector<Finding> notes = {};
};

/// Returns whether a launcher has already made this process one of several ranks.
bool is_one_of_several(const Job& job);

/// Returns the job as `run` would start it here, with a rank for each GPU, or `nproc` ranks. A
/// process that is already one of several ranks stays that rank.
Job job_to_launch(const Machine& machine, Job job, std::optional<int> nproc = {});

/// Returns the workers to start and the notes to log. It is a pure function of its arguments.
LaunchPlan plan_launch(const Machine& machine, const Job& job, const LaunchOptions& options,
                       const Environment& environment);

/// Returns whether `prepare` should rerun the program once for each of `gpus`.
bool should_auto_launch(const Job& job, int gpus, const Environment& environment);

}  // namespace autotrainer
#pragma GCC visibility pop
