#pragma once

// A warning from the scheduler only sets a flag, so that a run stops at a point of its choosing.

#include <csignal>
#include <stdexcept>
#include <vector>

#include "autotrainer/base/environment.h"
#include "autotrainer/base/log.h"
#include "autotrainer/base/peers.h"

namespace autotrainer {

/// A run has saved itself and stopped. Running it again resumes it.
class Preempted : public std::runtime_error {
 public:
  static constexpr int kExitStatus = 75;  ///< EX_TEMPFAIL.

  using std::runtime_error::runtime_error;
};

namespace preempt {

/// Returns those that were not watched before.
std::vector<int> watch(const std::vector<int>& signals = {SIGUSR1, SIGUSR2, SIGTERM});
bool preempted();
void reset();
/// Gives these signals, by default all, the handlers that they had.
void restore();
void restore(const std::vector<int>& signals);

/// Watches while it lives, and leaves no flag behind for the next run.
class Watch {
 public:
  Watch() : added_(watch()) {}
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;
  ~Watch() {
    restore(added_);
    reset();
  }

 private:
  std::vector<int> added_;
};

/// Asks SLURM to run this job again, unless it may not be requeued or has been cancelled.
bool requeue(const Environment& environment = Environment::current());

/// For all ranks, once the run is saved: requeues the job, and throws Preempted.
[[noreturn]] void stop(const std::string& where, const Peers& peers, const Log& log);

}  // namespace preempt
}  // namespace autotrainer
