#pragma once

// Declares Job, which describes this process's rank among the processes that train together.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "autotrainer/base/environment.h"

#pragma GCC visibility push(default)
namespace autotrainer {

enum class Mode : std::uint8_t { single, local_multi_gpu, slurm };

std::string_view name_of(Mode mode);

/// The kind of program that gave this process its rank. A launcher is ours, torchrun, or whatever
/// else sets RANK.
enum class Starter : std::uint8_t { none, srun, launcher };

/// The resources that SLURM granted. They are not always enforced by cgroups or affinity.
struct Allocation {
  std::optional<int> cpus_per_task = {};
  std::optional<int> cpus_on_node = {};
  std::optional<std::int64_t> memory_bytes = {};  ///< The memory on this node.
  int nodes = 1;
  int tasks_on_node = 1;  ///< The tasks that a plain `srun` would start on this node.
  int gpus_on_node = 0;
  int gpus_per_task = 0;
};

/// This process's place in the job that started it.
struct Job {
  Mode mode = Mode::single;
  Starter starter = Starter::none;
  int rank = 0;
  int local_rank = 0;
  int world_size = 1;
  int nodes = 1;
  int procs_per_node = 1;      ///< The number of ranks on this node.
  bool own_cores = false;      ///< Whether our launcher bound it to cores that no other rank has.
  bool own_gpu_first = false;  ///< Whether our launcher made its GPU the first that it sees.
  std::string master_addr = "127.0.0.1";
  int master_port = 29500;
  /// Whether torchrun, rather than rank 0, listens at the master's address.
  bool agent_store = false;
  int attempt = 0;             ///< The number of times that torchrun has restarted the workers.
  int timeout_seconds = 1800;  ///< The time limit of the rendezvous and of each collective.
  Allocation allocation = {};

  /// Returns whether all ranks are on this host, so that nothing need listen beyond loopback.
  bool on_loopback() const;
};

/// Returns the job that the environment describes. torchrun's variables take precedence over
/// SLURM's. Throws if one is malformed, naming it.
Job detect_job(const Environment& environment = Environment::current());

/// Returns `job` adjusted to a process group that the program has made itself, as with mp.spawn.
/// Where the variables do not describe that group, its ranks are taken to share this node.
Job job_in_group(Job job, int rank, int world_size);

/// Returns which of its `visible` GPUs this rank trains on, or no value if there are none. Throws
/// if the node's ranks see the same GPUs and outnumber them.
std::optional<int> gpu_of(const Job& job, int visible);

}  // namespace autotrainer
#pragma GCC visibility pop
