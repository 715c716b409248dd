// Gathers the facts about this machine and job that the `doctor` checks need, and runs the checks.

#include "launch/preflight.h"

#include <stdexcept>

#include "autotrainer/system/network.h"

namespace autotrainer {

std::vector<Finding> preflight(const Installation& installation) {
  Job job;
  Host host{.build = this_build(), .compiler = find_compiler()};
  try {
    job = detect_job();
    host.scratch = probe_scratch();
  } catch (const std::invalid_argument& error) {
    return {{.code = "job",
             .severity = Severity::failure,
             .message = "the job's environment variables are malformed",
             .remedy = error.what()}};
  }
  if (job.rank == 0 && !job.agent_store) {  // Only rank 0 will listen on the port.
    host.port_error = probe_port(job.master_port);
  }
  return diagnose(detect(), job, host, installation);
}

}  // namespace autotrainer
