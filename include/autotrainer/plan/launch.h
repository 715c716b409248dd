#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "autotrainer/base/finding.h"
#include "autotrainer/system/job.h"
#include "autotrainer/system/launcher.h"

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

struct LaunchPlan {
  std::vector<Worker> workers = {};  ///< A single one takes the launcher's place.
  std::vector<Finding> notes = {};
};

/// The job as `run` would start it here: a rank for each GPU, or `nproc`. A process that is one of
/// several ranks already stays that rank.
Job job_to_launch(const Machine& machine, Job job, std::optional<int> nproc = {});

/// A pure function of its arguments.
LaunchPlan plan_launch(const Machine& machine, const Job& job, const LaunchOptions& options,
                       const Environment& environment);

/// What runs a user's `script`: `python` if it is Python or not executable, else the program
/// itself, which may be on the PATH. Throws if there is no such file.
Command command_for(const std::string& script, const Command& arguments, const std::string& python);

/// `autotrainer run`. Returns the job's exit status; a single worker replaces this process.
int run(const Command& command, const LaunchOptions& options, const Log& log);

/// Whether `prepare` should rerun the program once for each of `gpus`.
bool should_auto_launch(const Job& job, int gpus, const Environment& environment);

/// The working directory when this library was loaded, before the program could change it.
const std::filesystem::path& starting_folder();

/// Reruns this program through `run`, in the folder where it started, and exits with that status.
[[noreturn]] void relaunch(int nproc, const Log& log);

}  // namespace autotrainer
