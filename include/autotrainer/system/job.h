#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "autotrainer/base/environment.h"

namespace autotrainer {

enum class Mode : std::uint8_t { single, local_multi_gpu, slurm };

std::string_view name_of(Mode mode);

/// What SLURM granted on this node. It is not always enforced by cgroups or affinity.
struct Allocation {
  std::optional<int> cpus_per_task = {};
  std::optional<int> cpus_on_node = {};
  std::optional<std::int64_t> memory_bytes = {};
};

/// This process's place in the job that started it.
struct Job {
  Mode mode = Mode::single;
  int rank = 0;
  int local_rank = 0;
  int world_size = 1;
  int nodes = 1;
  int procs_per_node = 1;  ///< On this node.
  std::string master_addr = "127.0.0.1";
  int master_port = 29500;
  Allocation allocation = {};
};

/// Reads torchrun's variables, then SLURM's. Throws if one is malformed, naming it.
Job detect_job(const Environment& environment = Environment::current());

}  // namespace autotrainer
