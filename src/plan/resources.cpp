// Divides a node's cores and memory among its ranks, within the limits of cgroups and SLURM, and
// sizes the loader's workers to fit.

#include "autotrainer/plan/resources.h"

#include <algorithm>

#include "base/format.h"
#include "base/text.h"

namespace autotrainer {

Share share_of(const Machine& machine, const Job& job) {
  const int ranks = job.procs_per_node;
  const auto& granted = job.allocation;
  // When srun or our launcher has bound this rank, its affinity is not shared with other ranks.
  const bool bound = job.own_cores || (granted.cpus_per_task && granted.cpus_on_node &&
                                       machine.cpu.logical < *granted.cpus_on_node);
  const int sharers = bound ? 1 : ranks;
  Share share{.cores = machine.cpu.logical / sharers, .limited_by = "CPU affinity"};
  const auto limit = [&](int cores, const char* source) {
    if (cores < share.cores) {
      share.cores = cores;
      share.limited_by = source;
    }
  };
  if (machine.cpu.quota) {
    limit(static_cast<int>(*machine.cpu.quota) / ranks, "the cgroup's CPU quota");
  }
  if (granted.cpus_per_task) {
    limit(*granted.cpus_per_task, "SLURM");
  } else if (granted.cpus_on_node) {
    limit(*granted.cpus_on_node / ranks, "SLURM");
  }
  share.cores = std::max(1, share.cores);
  share.threads = std::clamp(machine.cpu.physical / sharers, 1, share.cores);
  share.memory_bytes =
      std::min(machine.memory_bytes, granted.memory_bytes.value_or(machine.memory_bytes)) / ranks;
  share.shared_memory_bytes = machine.shared_memory_bytes / ranks;
  return share;
}

int threads_of(const Share& share, const Job& job, const Traits& traits) {
  const bool may_limit = job.world_size > 1 && !traits.threads_set_by_user;
  return may_limit ? std::min(traits.current.threads, share.threads) : traits.current.threads;
}

std::int64_t batches_in_shared_memory(const Share& share, std::int64_t batch_bytes) {
  const auto usable = share.shared_memory_bytes * 3 / 4;  // A quarter stays free.
  return (usable / std::max<std::int64_t>(1, batch_bytes)) - 1;
}

WorkerPlan plan_workers(const Share& share, std::int64_t batch_bytes) {
  // Each worker is a copy of the process, so more are rarely worth starting without a measurement.
  constexpr int kMostWorkers = 8;
  constexpr int kPrefetch = 2;
  const int workers = std::min(kMostWorkers, share.cores - 1);  // One core runs the loop.
  const auto room = batches_in_shared_memory(share, batch_bytes);
  if (workers == 0 || room >= std::int64_t{workers} * kPrefetch) {
    return {.workers = workers,
            .prefetch = workers > 0 ? kPrefetch : 0,
            .reason = fmt::format("this process has {}, by {}", count_of(share.cores, "core"),
                                  share.limited_by)};
  }
  const int fitting = static_cast<int>(std::clamp<std::int64_t>(room, 0, workers));
  return {.workers = fitting,
          .prefetch = fitting > 0 ? 1 : 0,
          .reason = fmt::format("{} of shared memory holds few batches of {}",
                                format_bytes(share.shared_memory_bytes), format_bytes(batch_bytes)),
          .capped = true};
}

}  // namespace autotrainer
