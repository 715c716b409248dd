#pragma once

// Pins: a batch size or a learning rate that is found once, and kept in a YAML file to commit.

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>

#include "autotrainer/base/log.h"
#include "autotrainer/base/peers.h"
#include "autotrainer/recipe/range_test.h"
#include "autotrainer/search/batch_search.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// A batch size and its accumulation, whose product with `num_devices` is the effective batch size.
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

/// Returns the pin whose batch is the largest divisor of each device's share, up to `most`.
BatchPin split_batch(std::int64_t effective_batch_size, int num_devices, std::int64_t most);

/// Returns the pinned batch size after checking it with one step, or else searches and pins one.
/// The ranks agree on the smallest.
BatchPin pin_batch_size(const FitsInMemory& fits, std::int64_t effective_batch_size,
                        int num_devices, const PinOptions& options, const Peers& peers,
                        const Log& log);

/// Returns the pinned rate, or else finds and pins one. Every rank gets rank 0's rate.
LRPin pin_learning_rate(const std::function<FoundRate()>& find, const PinOptions& options,
                        const Peers& peers, const Log& log);

/// Returns `fits`, made safe for host memory: a size is not tried if, by the peaks of smaller ones,
/// it would pass `limit_bytes`. The kernel would kill the process instead of failing an allocation.
FitsInMemory within_host_memory(FitsInMemory fits, std::int64_t limit_bytes);

}  // namespace autotrainer
#pragma GCC visibility pop
