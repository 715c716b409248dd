#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "autotrainer/base/environment.h"

namespace autotrainer {

enum class Mode : std::uint8_t { single, local_multi_gpu, slurm };

std::string_view name_of(Mode mode);

/// What gave this process its rank. A launcher is ours, torchrun, or whatever else sets RANK.
enum class Starter : std::uint8_t { none, srun, launcher };

/// What SLURM granted. It is not always enforced by cgroups or affinity.
struct Allocation {
  std::optional<int> cpus_per_task = {};
  std::optional<int> cpus_on_node = {};
  std::optional<std::int64_t> memory_bytes = {};  ///< On this node.
  int nodes = 1;
  int tasks_on_node = 1;  ///< That a plain `srun` would start.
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
  int procs_per_node = 1;      ///< On this node.
  bool own_cores = false;      ///< Whether our launcher bound it to cores that no other rank has.
  bool own_gpu_first = false;  ///< Whether our launcher made its GPU the first that it sees.
  std::string master_addr = "127.0.0.1";
  int master_port = 29500;
  bool agent_store = false;    ///< Whether torchrun listens at the master's address, or rank 0.
  int attempt = 0;             ///< How often torchrun has restarted the workers.
  int timeout_seconds = 1800;  ///< For the rendezvous, and for each collective.
  Allocation allocation = {};

  /// Whether all ranks are on this host, so that nothing need listen beyond loopback.
  bool on_loopback() const;
};

/// Reads torchrun's variables, then SLURM's. Throws if one is malformed, naming it.
Job detect_job(const Environment& environment = Environment::current());

/// `job`, for a process in a group that the program has made itself, as with mp.spawn. Where the
/// variables do not describe that group, its ranks are taken to share this node.
Job job_in_group(Job job, int rank, int world_size);

/// Which of its `visible` GPUs this rank trains on; nothing without any. Throws if the node's ranks
/// see the same GPUs and outnumber them.
std::optional<int> gpu_of(const Job& job, int visible);

}  // namespace autotrainer
