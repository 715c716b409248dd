#pragma once

// Declares each rank's share of a node's cores and memory, and the threads and loader workers that
// fit in it.

#include <cstdint>
#include <string>

#include "autotrainer/plan/traits.h"
#include "autotrainer/system/job.h"
#include "autotrainer/system/machine.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// One rank's share of the node's cores and memory.
struct Share {
  int cores = 1;    ///< The number of processes that the rank may keep busy.
  int threads = 1;  ///< The number of compute threads, at most the rank's physical cores.
  std::int64_t memory_bytes = 0;
  std::int64_t shared_memory_bytes = 0;
  std::string limited_by = {};  ///< The name of the limit that sets `cores`.
};

Share share_of(const Machine& machine, const Job& job);

/// Returns the number of compute threads that a rank starts with. By torch's default, each rank
/// would take the whole node.
int threads_of(const Share& share, const Job& job, const Traits& traits);

/// Returns how many batches the workers may have queued. Each lives in /dev/shm, as does the one in
/// use.
std::int64_t batches_in_shared_memory(const Share& share, std::int64_t batch_bytes);

struct WorkerPlan {
  int workers = 0;
  int prefetch = 0;
  std::string reason = {};
  bool capped = false;  ///< Whether shared memory limited the plan.
};

/// Plans as many loader workers as the share has cores and shared memory for.
WorkerPlan plan_workers(const Share& share, std::int64_t batch_bytes);

}  // namespace autotrainer
#pragma GCC visibility pop
