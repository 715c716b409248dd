#pragma once

#include <cstdint>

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

}  // namespace autotrainer
