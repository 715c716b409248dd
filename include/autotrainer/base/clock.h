#pragma once

// Defines the clock that timing code reads, so that tests can replace it.

#include <chrono>
#include <functional>

#pragma GCC visibility push(default)
namespace autotrainer {

/// A source of time, in seconds since some fixed moment. Tests pass a simulated one.
using Clock = std::function<double()>;

/// Returns the machine's monotonic time in seconds.
inline double steady_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace autotrainer
#pragma GCC visibility pop
