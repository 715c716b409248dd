// Installs the SIGINT handler that turns the first Ctrl-C into a flag, which long work polls.

#include "system/interrupt.h"

#include <atomic>

namespace autotrainer {
namespace {

std::atomic<bool> caught = false;
struct sigaction displaced{};

void on_interrupt(int /*signal*/) {
  caught = true;
  ::sigaction(SIGINT, &displaced, nullptr);
}

}  // namespace

InterruptGuard::InterruptGuard() {
  ::sigaction(SIGINT, nullptr, &previous_);
  if (previous_.sa_handler == SIG_IGN || previous_.sa_handler == on_interrupt) {
    return;
  }
  caught = false;
  displaced = previous_;
  struct sigaction action{};
  action.sa_handler = on_interrupt;
  action.sa_flags = SA_RESTART;
  ::sigaction(SIGINT, &action, nullptr);
}

InterruptGuard::~InterruptGuard() {
  ::sigaction(SIGINT, &previous_, nullptr);
  caught = false;
}

bool InterruptGuard::interrupted() { return caught; }

}  // namespace autotrainer
