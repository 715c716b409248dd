// Builds TensorFlow's TF_CONFIG value from the job's hosts and this process's place among them.

#include "system/tf_config.h"

#include <vector>

#include "base/errors.h"
#include "base/format.h"
#include "base/json.h"
#include "system/hostlist.h"
#include "system/job_counts.h"

namespace autotrainer {

std::string tf_config(const Job& job, const Environment& environment) {
  std::vector<std::string> workers;
  const auto add = [&](const std::string& host, int count) {
    for (int i = 0; i < count; ++i) {
      workers.push_back(fmt::format("{}:{}", host, job.master_port + 1 + std::ssize(workers)));
    }
  };
  std::int64_t index = job.rank;
  if (job.nodes == 1) {
    add(job.master_addr, job.world_size);
  } else {
    const auto hosts = expand_hosts(environment.text("SLURM_STEP_NODELIST"));
    for (std::int64_t node = 0; node < std::ssize(hosts); ++node) {
      // The index follows the node and local rank, as srun may assign ranks to nodes round-robin.
      if (node == environment.integer("SLURM_NODEID", 0)) {
        index = std::ssize(workers) + job.local_rank;
      }
      add(hosts[node],
          count_on_node(environment.text("SLURM_STEP_TASKS_PER_NODE"), node).value_or(0));
    }
  }
  require(std::ssize(workers) == job.world_size,
          "The hosts of this job's workers are unknown. Start them with srun, or set TF_CONFIG.");
  const Json config = {{"cluster", {{"worker", workers}}},
                       {"task", {{"type", "worker"}, {"index", index}}}};
  return config.dump();
}

}  // namespace autotrainer
