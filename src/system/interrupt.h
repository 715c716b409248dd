#pragma once

#include <csignal>

#pragma GCC visibility push(default)
namespace autotrainer {

/// Makes Ctrl-C only set a flag while the guard lives, so that work can stop at a safe point. A
/// second Ctrl-C goes to the program's own handler. An ignored SIGINT stays ignored.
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
#pragma GCC visibility pop
