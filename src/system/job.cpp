#include "autotrainer/system/job.h"

#include <algorithm>
#include <array>

#include "autotrainer/base/errors.h"
#include "autotrainer/base/text.h"
#include "base/format.h"

namespace autotrainer {
namespace {

constexpr int kHighestPort = 65535;

/// "node01" for "node[01-04],gpu7"; "r1n3" for "r[1-2]n[3,5]".
std::string first_host(std::string_view hosts) {
  std::string host;
  while (!hosts.empty() && hosts.front() != ',') {
    if (hosts.front() == '[') {
      host += hosts.substr(1, hosts.find_first_of("-,]") - 1);
      hosts.remove_prefix(std::min(hosts.find(']'), hosts.size() - 1));
    } else {
      host += hosts.front();
    }
    hosts.remove_prefix(1);
  }
  return host;
}

/// The entry for `node` in a list such as "2(x3),1".
std::optional<int> count_on_node(const std::string& counts, std::int64_t node) {
  for (const auto& entry : split(counts, ',')) {
    const auto open = entry.find("(x");
    const auto count = parse_integer(entry.substr(0, open));
    const auto repeats = open == std::string::npos
                             ? 1
                             : parse_integer(entry.substr(open + 2, entry.size() - open - 3));
    if (!count || *count < 1 || !repeats) {
      break;
    }
    node -= *repeats;
    if (node < 0) {
      return static_cast<int>(*count);
    }
  }
  return std::nullopt;
}

Allocation read_allocation(const Environment& env) {
  constexpr std::int64_t kMebibyte = 1 << 20;
  Allocation allocation{.cpus_on_node = env.integer("SLURM_CPUS_ON_NODE", 1)};
  const int per_node = env.integer("SLURM_MEM_PER_NODE", 0).value_or(0);  // 0 is all of it.
  const int per_cpu = env.integer("SLURM_MEM_PER_CPU", 0).value_or(0);
  if (per_node > 0) {
    allocation.memory_bytes = kMebibyte * per_node;
  } else if (per_cpu > 0 && allocation.cpus_on_node) {
    allocation.memory_bytes = kMebibyte * per_cpu * *allocation.cpus_on_node;
  }
  return allocation;
}

void read_slurm(const Environment& env, Job& job) {
  job.mode = Mode::slurm;
  job.allocation = read_allocation(env);
  const auto hosts = env.text("SLURM_STEP_NODELIST", env.text("SLURM_JOB_NODELIST"));
  job.master_addr = hosts.empty() ? job.master_addr : first_host(hosts);
  // A batch script has SLURM_PROCID and SLURM_NTASKS too, yet is one process. Only srun's tasks
  // have a step.
  const auto tasks = env.integer("SLURM_STEP_NUM_TASKS", 1);
  if (!tasks) {
    return;
  }
  job.world_size = *tasks;
  job.rank = env.integer("SLURM_PROCID", 0).value_or(0);
  job.local_rank = env.integer("SLURM_LOCALID", 0).value_or(0);
  job.nodes = env.integer("SLURM_STEP_NUM_NODES", 1).value_or(1);
  job.procs_per_node = count_on_node(env.text("SLURM_STEP_TASKS_PER_NODE"),
                                     env.integer("SLURM_NODEID", 0).value_or(0))
                           .value_or((*tasks + job.nodes - 1) / job.nodes);
  job.allocation.cpus_per_task = env.integer("SLURM_CPUS_PER_TASK", 1);
}

void read_launcher(const Environment& env, int world_size, Job& job) {
  const bool is_slurm_task = job.mode == Mode::slurm && job.world_size == world_size;
  job.rank = env.integer("RANK", 0).value_or(0);
  job.local_rank = env.integer("LOCAL_RANK", 0).value_or(job.local_rank);
  if (is_slurm_task) {
    return;
  }
  job.world_size = world_size;
  job.procs_per_node = env.integer("LOCAL_WORLD_SIZE", 1).value_or(world_size);
  job.nodes = (world_size + job.procs_per_node - 1) / job.procs_per_node;
  job.allocation.cpus_per_task.reset();  // One task's cores are split among several ranks.
  if (job.mode == Mode::single && world_size > 1) {
    job.mode = Mode::local_multi_gpu;
  }
}

}  // namespace

std::string_view name_of(Mode mode) {
  constexpr std::array kNames = {"single", "local_multi_gpu", "slurm"};
  return kNames.at(static_cast<std::size_t>(mode));
}

Job detect_job(const Environment& environment) {
  Job job;
  if (!environment.text("SLURM_JOB_ID").empty()) {
    read_slurm(environment, job);
  }
  const auto world_size = environment.integer("WORLD_SIZE", 1);
  if (world_size && !environment.text("RANK").empty()) {
    read_launcher(environment, *world_size, job);
  }
  require(job.rank < job.world_size,
          fmt::format("Rank {} is outside a world of {}. Correct or unset RANK and WORLD_SIZE.",
                      job.rank, job.world_size));
  job.master_addr = environment.text("MASTER_ADDR", job.master_addr);
  job.master_port =
      environment.integer("AUTOTRAINER_PORT", 1, kHighestPort).value_or(job.master_port);
  job.master_port = environment.integer("MASTER_PORT", 1, kHighestPort).value_or(job.master_port);
  return job;
}

}  // namespace autotrainer
