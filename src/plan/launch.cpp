// Plans the workers that `autotrainer run` starts on this node, with their ranks, cores and
// environment variables. It starts no process itself.

#include "plan/launch.h"

#include <algorithm>
#include <map>
#include <set>

#include "autotrainer/system/network.h"
#include "base/errors.h"
#include "base/format.h"
#include "base/text.h"
#include "plan/allocation.h"

namespace autotrainer {
namespace {

using Cores = std::vector<Cpus>;

/// Returns one of `parts` near-equal slices of the cores. Neighbouring cores stay together, as they
/// share caches.
Cpus part_of(const Cores& cores, std::size_t part, std::size_t parts) {
  Cpus cpus;
  for (auto i = cores.size() * part / parts; i < cores.size() * (part + 1) / parts; ++i) {
    cpus.insert(cpus.end(), cores[i].begin(), cores[i].end());
  }
  return cpus;
}

Cores cores_near(const Machine& machine, int rank) {
  const auto near = rank < std::ssize(machine.gpus) ? machine.gpus[rank].near : Cpus{};
  auto cores = machine.cpu.cores;
  std::erase_if(cores, [&](auto& core) { return std::ranges::count(near, core.front()) == 0; });
  return cores;
}

/// Maps each set of cores to the ranks that split it. If an allocation has too few cores on some
/// GPU's socket, all ranks split all cores.
std::map<Cores, std::vector<int>> neighbourhoods(const Machine& machine, int ranks) {
  std::map<Cores, std::vector<int>> by_socket;
  std::map<Cores, std::vector<int>> as_one;
  for (int rank = 0; rank < ranks; ++rank) {
    by_socket[cores_near(machine, rank)].push_back(rank);
    as_one[machine.cpu.cores].push_back(rank);
  }
  const std::size_t fair = machine.cpu.cores.size() / ranks;
  std::set<Cpus> taken;
  for (const auto& [cores, members] : by_socket) {
    const bool apart = std::ranges::all_of(cores, [&](auto& c) { return taken.insert(c).second; });
    if (!apart || cores.size() / members.size() < std::max<std::size_t>(1, fair / 2)) {
      return as_one;
    }
  }
  return by_socket;
}

Worker worker_for(const Job& job, const Environment& environment) {
  Worker worker{.survives_warning = job.mode == Mode::slurm};
  if (job.on_loopback() && job.world_size > 1) {
    worker.variables = interface_variables(job, {}, environment);
  }
  worker.variables.insert({{"RANK", std::to_string(job.rank)},
                           {"LOCAL_RANK", std::to_string(job.local_rank)},
                           {"WORLD_SIZE", std::to_string(job.world_size)},
                           {"LOCAL_WORLD_SIZE", std::to_string(job.procs_per_node)},
                           {"MASTER_ADDR", job.master_addr},
                           {"MASTER_PORT", std::to_string(job.master_port)},
                           {"AUTOTRAINER_ACTIVE", "1"},
                           {"AUTOTRAINER_MODE", std::string(name_of(job.mode))}});
  return worker;
}

std::vector<Worker> local_workers(const Machine& machine, Job job, const Environment& environment) {
  std::vector<Worker> workers;
  for (auto& cpus : share_cores(machine, job.world_size)) {
    auto& worker = workers.emplace_back(worker_for(job, environment));
    if (job.world_size > 1 && !cpus.empty()) {
      worker.cpus = std::move(cpus);
      worker.variables.emplace("AUTOTRAINER_OWN_CORES", "1");
    }
    job.local_rank = ++job.rank;
  }
  return workers;
}

/// Makes `gpu` the worker's first visible GPU. The others stay visible, as NCCL reaches them
/// directly.
void put_gpu_first(Worker& worker, int gpu, const Machine& machine,
                   const Environment& environment) {
  const auto listed = environment.text("CUDA_VISIBLE_DEVICES");
  std::vector<std::string> names(machine.gpus.size());
  for (std::size_t i = 0; i < names.size(); ++i) {
    names[i] = listed.empty() ? std::to_string(i) : trim(split(listed, ',').at(i));
  }
  std::ranges::rotate(names, names.begin() + gpu);
  worker.variables.emplace("CUDA_VISIBLE_DEVICES", join(names, ","));
  worker.variables.emplace("AUTOTRAINER_OWN_GPU_FIRST", join(names, ","));
}

Finding launch_summary(const Machine& machine, const Job& job, const Worker& first) {
  const auto where = machine.gpus.empty() ? "on the CPU" : "one for each GPU";
  const auto cores = first.cpus.empty() ? "sharing the cores" : "each on cores of its own";
  return {.code = "launch",
          .message = fmt::format("starting {} workers, {}, {}; they meet at {}:{}", job.world_size,
                                 where, cores, job.master_addr, job.master_port)};
}

}  // namespace

std::vector<Cpus> share_cores(const Machine& machine, int ranks) {
  std::vector<Cpus> shares(ranks);
  if (std::ssize(machine.cpu.cores) >= ranks) {
    for (const auto& [cores, members] : neighbourhoods(machine, ranks)) {
      for (std::size_t i = 0; i < members.size(); ++i) {
        shares[members[i]] = part_of(cores, i, members.size());
      }
    }
  }
  return shares;
}

bool is_one_of_several(const Job& job) {
  return job.starter != Starter::none && job.world_size > 1;
}

Job job_to_launch(const Machine& machine, Job job, std::optional<int> nproc) {
  constexpr int kMostWorkers = 1024;
  const int gpus = static_cast<int>(machine.gpus.size());
  const int count = nproc.value_or(std::max(1, gpus));
  require(count >= 1 && count <= kMostWorkers,
          fmt::format("--nproc is {}. Give a number from 1 to {}.", count, kMostWorkers));
  if (is_one_of_several(job)) {
    return job;
  }
  require(gpus == 0 || count <= gpus,
          fmt::format("--nproc is {}, but workers cannot share {}. Give at most {}, or set "
                      "CUDA_VISIBLE_DEVICES= to train on the CPU.",
                      count, count_of(gpus, "GPU"), gpus));
  job.world_size = job.procs_per_node = count;
  job.master_addr = kLoopback;
  job.allocation.cpus_per_task.reset();
  job.allocation.gpus_per_task = 0;
  if (job.mode == Mode::single && count > 1) {
    job.mode = Mode::local_multi_gpu;
  }
  return job;
}

LaunchPlan plan_launch(const Machine& machine, const Job& job, const LaunchOptions& options,
                       const Environment& environment) {
  auto launched = job_to_launch(machine, job, options.nproc);
  LaunchPlan plan{.workers = is_one_of_several(job)
                                 ? std::vector{worker_for(job, environment)}
                                 : local_workers(machine, launched, environment)};
  for (auto& worker : plan.workers) {
    if (options.own_gpu_first && !machine.gpus.empty()) {
      const auto gpu = gpu_of(launched, static_cast<int>(machine.gpus.size()));
      put_gpu_first(worker, gpu.value_or(0), machine, environment);
    }
    ++launched.local_rank;
  }
  if (is_one_of_several(job) && options.nproc && job.rank == 0) {
    plan.notes.push_back(
        {.code = "nproc",
         .severity = Severity::warning,
         .message =
             fmt::format("--nproc is ignored: this is one of {} ranks already", job.world_size)});
  }
  if (const auto idle = check_idle_nodes(job)) {
    plan.notes.push_back(*idle);
  }
  if (plan.workers.size() > 1) {
    plan.notes.push_back(launch_summary(machine, launched, plan.workers.front()));
  }
  return plan;
}

bool should_auto_launch(const Job& job, int gpus, const Environment& environment) {
  return gpus > 1 && job.mode == Mode::single && job.starter == Starter::none &&
         !environment.has("RANK") && !environment.has("LOCAL_RANK");
}

}  // namespace autotrainer
