#pragma once

#include <optional>
#include <string>
#include <vector>

#include "autotrainer/base/finding.h"
#include "autotrainer/system/job.h"
#include "autotrainer/system/machine.h"

namespace autotrainer {

/// Whole cores for each of `ranks` workers, none shared, and near its GPU where there are enough.
/// The lists are empty when there are fewer cores than ranks.
std::vector<Cpus> share_cores(const Machine& machine, int ranks);

struct LaunchOptions {
  std::optional<int> nproc = {};  ///< By default, one worker for each GPU.
  /// Makes each worker's GPU its "cuda:0", for a script that was written for one GPU. One that
  /// picks its GPU by LOCAL_RANK needs it off.
  bool own_gpu_first = false;
};

struct Worker {
  Variables variables = {};  ///< On top of the launcher's own.
  Cpus cpus = {};            ///< To bind it to; empty for no binding.
  /// SLURM warns of the time limit with SIGUSR1, which would kill a program that has no handler.
  bool survives_warning = false;
};

struct LaunchPlan {
  std::vector<Worker> workers = {};  ///< A single one takes the launcher's place.
  std::vector<Finding> notes = {};
};

/// Whether a launcher has already made this process one of several ranks.
bool is_one_of_several(const Job& job);

/// The job as `run` would start it here: a rank for each GPU, or `nproc`. A process that is one of
/// several ranks already stays that rank.
Job job_to_launch(const Machine& machine, Job job, std::optional<int> nproc = {});

/// A pure function of its arguments.
LaunchPlan plan_launch(const Machine& machine, const Job& job, const LaunchOptions& options,
                       const Environment& environment);

/// Whether `prepare` should rerun the program once for each of `gpus`.
bool should_auto_launch(const Job& job, int gpus, const Environment& environment);

}  // namespace autotrainer
