#pragma once

#include <csignal>

namespace autotrainer {

/// While it lives, Ctrl-C only sets a flag, so that work stops at a point of its own choosing.
/// A second Ctrl-C goes to the program's own handler. An ignored SIGINT stays ignored.
class InterruptGuard {
 public:
  InterruptGuard();
  InterruptGuard(const InterruptGuard&) = delete;
  InterruptGuard& operator=(const InterruptGuard&) = delete;
  ~InterruptGuard();

  static bool interrupted();

 private:
  struct sigaction previous_{};
};

}  // namespace autotrainer
