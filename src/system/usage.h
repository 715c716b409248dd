#pragma once

// Declares measurements of the CPU time and memory that this process and its descendants use.

#include <atomic>
#include <cstdint>
#include <thread>

#pragma GCC visibility push(default)
namespace autotrainer {

/// The resources used by this process and all of its descendants, such as a loader's workers.
struct Usage {
  double cpu_seconds = 0;
  std::int64_t memory_bytes = 0;  ///< The resident memory, counting each shared page once.
};

/// Returns the usage of this process and its descendants. It takes some milliseconds for each GiB.
Usage process_tree_usage();

struct ResidentMemory {
  std::int64_t bytes = 0;
  std::int64_t peak_bytes = 0;  ///< The peak since the process began.
};

/// Returns the resident memory of this process alone.
ResidentMemory resident_memory();

/// Measures this process's peak memory while the watch lives. Linux's own peak is exact, but helps
/// only once it passes an earlier one, so a thread also samples every millisecond.
class MemoryWatch {
 public:
  MemoryWatch();

  std::int64_t peak_bytes() const;

 private:
  ResidentMemory before_ = resident_memory();
  std::atomic<std::int64_t> seen_ = before_.bytes;
  std::jthread watcher_;
};

}  // namespace autotrainer
#pragma GCC visibility pop
