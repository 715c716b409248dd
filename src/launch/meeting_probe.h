#pragma once

// Declares how the launcher sees, from outside, whether its workers have formed a process group.

#include <sys/types.h>

#include <vector>

namespace autotrainer {

/// Returns whether the job's port is or has just been in use, or every worker listens on a TCP port
/// of its own and has a connection, as with Gloo, NCCL and TensorFlow. Returns true where /proc
/// cannot tell.
bool have_ranks_met(const std::vector<pid_t>& workers, int port);

}  // namespace autotrainer
