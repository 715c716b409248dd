// Checks a SLURM allocation for idle or shared GPUs, too few cores and unused nodes.

#include "plan/allocation.h"

#include "base/format.h"
#include "base/text.h"

namespace autotrainer {
namespace {

Finding fault(Severity severity, const std::string& message, const std::string& remedy) {
  return {.code = "allocation", .severity = severity, .message = message, .remedy = remedy};
}

/// Returns the number of ranks on this node. In a batch script, that is the number of tasks that
/// `srun` will start.
int ranks_on_node(const Job& job) {
  return job.starter == Starter::none ? job.allocation.tasks_on_node : job.procs_per_node;
}

std::optional<Finding> check_cores(const Job& job) {
  const auto& granted = job.allocation;
  const int ranks = std::max(ranks_on_node(job), granted.gpus_on_node);
  if (granted.gpus_on_node == 0 || !granted.cpus_on_node || *granted.cpus_on_node >= 2 * ranks) {
    return std::nullopt;
  }
  return fault(Severity::warning,
               fmt::format("{} for {} leave none for loading data",
                           count_of(*granted.cpus_on_node, "core"), count_of(ranks, "rank")),
               "Ask for --cpus-per-task=4 or more.");
}

}  // namespace

std::optional<Finding> check_granted_gpus(const Machine& machine, const Job& job) {
  const int ranks = ranks_on_node(job);
  const int gpus = job.allocation.gpus_on_node;
  if (gpus > 0 && machine.gpus.empty()) {
    return fault(
        Severity::failure,
        fmt::format("SLURM granted {} on this node, but none is visible", count_of(gpus, "GPU")),
        "Leave CUDA_VISIBLE_DEVICES as SLURM sets it, and check nvidia-smi on the node.");
  }
  if (gpus == 0 && !machine.gpus.empty()) {
    return fault(Severity::warning,
                 "training would use GPUs that SLURM has not granted to this job",
                 "Ask for them with --gres=gpu:N, or set CUDA_VISIBLE_DEVICES= to use the CPU.");
  }
  // `autotrainer run` spreads a lone task over its GPUs.
  const bool lone_task = ranks == 1 && job.allocation.nodes == 1;
  if (gpus == 0 || ranks == gpus || lone_task || job.allocation.gpus_per_task > 0) {
    return std::nullopt;
  }
  return fault(
      ranks > gpus ? Severity::failure : Severity::warning,
      fmt::format("this node has {} and {}, so {}", count_of(ranks, "task"), count_of(gpus, "GPU"),
                  ranks > gpus ? "tasks would share a GPU" : "GPUs stay idle"),
      fmt::format("Use --ntasks-per-node={}, or --gres=gpu:{}.", gpus, ranks));
}

std::vector<Finding> check_allocation(const Machine& machine, const Job& job) {
  if (job.mode != Mode::slurm) {
    return {};
  }
  std::vector<Finding> findings;
  for (const auto& found :
       {check_granted_gpus(machine, job), check_cores(job), check_idle_nodes(job)}) {
    if (found) {
      findings.push_back(*found);
    }
  }
  if (findings.empty()) {
    findings.push_back({.code = "allocation",
                        .message = fmt::format("SLURM: {}; {} and {} on this one",
                                               count_of(job.allocation.nodes, "node"),
                                               count_of(ranks_on_node(job), "task"),
                                               count_of(job.allocation.gpus_on_node, "GPU"))});
  }
  return findings;
}

std::optional<Finding> check_idle_nodes(const Job& job) {
  // An srun step on only some of the nodes is deliberate, as in a sweep.
  if (job.starter != Starter::none || job.allocation.nodes == 1) {
    return std::nullopt;
  }
  return fault(Severity::warning,
               fmt::format("the job has {} nodes, but without srun only this one is used",
                           job.allocation.nodes),
               "Start the training with srun, or submit it with autotrainer sbatch.");
}

}  // namespace autotrainer
