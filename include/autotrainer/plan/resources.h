#pragma once

#include <cstdint>
#include <string>

#include "autotrainer/plan/traits.h"
#include "autotrainer/system/job.h"
#include "autotrainer/system/machine.h"

namespace autotrainer {

/// One rank's part of the node.
struct Share {
  int cores = 1;    ///< Processes that it may keep busy.
  int threads = 1;  ///< Compute threads: no more than its physical cores.
  std::int64_t memory_bytes = 0;
  std::int64_t shared_memory_bytes = 0;
  std::string limited_by = {};  ///< What sets `cores`.
};

Share share_of(const Machine& machine, const Job& job);

/// The compute threads that a rank starts from. Left to torch, each would take the whole node.
int threads_of(const Share& share, const Job& job, const Traits& traits);

/// How many batches workers may have queued. Each lives in /dev/shm, as does the one in use.
std::int64_t batches_in_shared_memory(const Share& share, std::int64_t batch_bytes);

struct WorkerPlan {
  int workers = 0;
  int prefetch = 0;
  std::string reason = {};
  bool capped = false;  ///< By shared memory.
};

/// As many loader workers as the share has cores and shared memory for.
WorkerPlan plan_workers(const Share& share, std::int64_t batch_bytes);

}  // namespace autotrainer
