#pragma once

// Declares the search for the largest batch size that fits in memory.

#include <cstdint>
#include <functional>
#include <string>

#include "autotrainer/base/peers.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// A callback that tries a batch size, and returns false if memory ran out. It throws other errors.
using FitsInMemory = std::function<bool(std::int64_t)>;

/// Returns the largest size up to `most` for which `fits` was called and returned true. It doubles
/// from `start`, then bisects. Throws if no size fits.
std::int64_t largest_batch(const FitsInMemory& fits, std::int64_t start, std::int64_t most);

/// Returns the message for a batch of 1 that runs out of memory, with the original error, if given.
std::string no_batch_fits(const std::string& cause = {});

struct BatchGrowth {
  std::int64_t size;
  std::string message;
};

/// Implements `auto_bs`: grows `current` until memory runs out, then backs off to leave room for
/// fragmentation. The result is at most `most` and at most `samples`, and the same on every rank.
/// Each rank probes alone, as running out of memory inside a collective would hang the others.
BatchGrowth grow_batch(const FitsInMemory& fits, std::int64_t current, std::int64_t most,
                       std::int64_t samples, const Peers& peers = {});

}  // namespace autotrainer
#pragma GCC visibility pop
