#pragma once

// Declares a caching allocator for large host tensors.

#include <cstddef>

#pragma GCC visibility push(default)
namespace autotrainer {

/// Turns the pool on or off. While it is on, freed host tensors of 128 KiB or more are kept for the
/// next tensor of their size. Otherwise malloc returns large blocks to the operating system, and
/// each step faults its activations in again, page by page. The pool adds at most a quarter to the
/// process's peak memory, and at most doubles its own peak in use. Turning it off releases what it
/// keeps.
void enable_memory_pool(bool on);
bool memory_pool_enabled();

/// Returns the bytes that the pool keeps and that are not in use.
std::size_t memory_pool_idle_bytes();

}  // namespace autotrainer
#pragma GCC visibility pop
