#pragma once

#include <cstddef>

namespace autotrainer {

/// malloc hands large blocks back to the kernel, so each step faults its activations in again,
/// page by page. While the pool is on, freed host tensors of 128 KiB or more are kept for the next
/// tensor of their size. It never holds more than 1.25 times the most that was in use at once.
/// Turning it off releases what it keeps.
void enable_memory_pool(bool on);
bool memory_pool_enabled();

/// The bytes that are kept and not in use.
std::size_t memory_pool_idle_bytes();

}  // namespace autotrainer
