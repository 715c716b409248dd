#pragma once

#include <atomic>
#include <cstdint>
#include <thread>

namespace autotrainer {

/// What this process and all of its descendants use, such as a loader's workers.
struct Usage {
  double cpu_seconds = 0;
  std::int64_t memory_bytes = 0;  ///< A page that several of them share counts once.
};

/// Takes some milliseconds for each GiB.
Usage family_usage();

struct Residence {
  std::int64_t bytes = 0;
  std::int64_t peak_bytes = 0;  ///< Since the process began.
};

/// Of this process alone.
Residence resident_memory();

/// The most that this process holds while the watch lives. The kernel's own peak is exact, but
/// tells only once it passes an earlier one; so a thread also looks every millisecond.
class MemoryWatch {
 public:
  MemoryWatch();

  std::int64_t peak_bytes() const;

 private:
  Residence before_ = resident_memory();
  std::atomic<std::int64_t> seen_ = before_.bytes;
  std::jthread watcher_;
};

}  // namespace autotrainer
