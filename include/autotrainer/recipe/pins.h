#pragma once

// What was found once, in a small YAML file for users to commit.

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>

#include "autotrainer/base/log.h"
#include "autotrainer/base/peers.h"
#include "autotrainer/recipe/range_test.h"
#include "autotrainer/search/batch_search.h"

namespace autotrainer {

/// `device_batch * accumulate_grad_batches * num_devices` is exactly `effective_batch_size`.
struct BatchPin {
  std::int64_t device_batch = 1;
  std::int64_t accumulate_grad_batches = 1;
  std::int64_t effective_batch_size = 1;
  int num_devices = 1;
};

struct LRPin {
  double learning_rate = 0;
};

struct PinOptions {
  std::filesystem::path pin_path = {};  ///< Empty to search, and keep nothing.
  bool retune = false;
};

/// The largest divisor of each device's share that is at most `most`.
BatchPin split_batch(std::int64_t effective_batch_size, int num_devices, std::int64_t most);

/// Searches unless there is a pin, which it then checks with one step. The ranks agree on the
/// least.
BatchPin pin_batch_size(const FitsInMemory& fits, std::int64_t effective_batch_size,
                        int num_devices, const PinOptions& options, const Peers& peers,
                        const Log& log);

/// Every rank gets rank 0's rate.
LRPin pin_learning_rate(const std::function<FoundRate()>& find, const PinOptions& options,
                        const Peers& peers, const Log& log);

/// For a host, whose kernel kills a process that runs out of memory instead of failing its
/// allocation. A size is not tried if, by the peaks of smaller ones, it would pass `limit_bytes`.
FitsInMemory within_host_memory(FitsInMemory fits, std::int64_t limit_bytes);

}  // namespace autotrainer
