#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "autotrainer/base/peers.h"

namespace autotrainer {

/// Whether a batch of this size ran, as opposed to running out of memory. Other errors it throws.
using FitsInMemory = std::function<bool(std::int64_t)>;

/// The largest size up to `most` for which `fits` was called and said yes: it doubles from
/// `start`, then bisects. Throws if no size fits.
std::int64_t largest_batch(const FitsInMemory& fits, std::int64_t start, std::int64_t most);

struct BatchGrowth {
  std::int64_t size;
  std::string message;
};

/// `auto_bs`: grows `current` until memory runs out, then backs off, leaving room for
/// fragmentation. The result is at most `most` and at most `samples`, and the same on every rank:
/// each probes alone, as running out of memory inside a collective would hang the others.
BatchGrowth grow_batch(const FitsInMemory& fits, std::int64_t current, std::int64_t most,
                       std::int64_t samples, const Peers& peers = {});

}  // namespace autotrainer
