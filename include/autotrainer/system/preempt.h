#pragma once

// Declares the handling of preemption. The job scheduler's warning signal only sets a flag, so that
// a run can save itself and stop at a safe point.

#include <csignal>
#include <stdexcept>
#include <vector>

#include "autotrainer/base/environment.h"
#include "autotrainer/base/log.h"
#include "autotrainer/base/peers.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// The error that says that a run has saved itself and stopped. Running it again resumes it.
class Preempted : public std::runtime_error {
 public:
  static constexpr int kExitStatus = 75;  ///< This is EX_TEMPFAIL of sysexits.h.

  using std::runtime_error::runtime_error;
};

namespace preempt {

/// Makes these signals set the `preempted` flag. Returns the signals that were not watched before.
std::vector<int> watch(const std::vector<int>& signals = {SIGUSR1, SIGUSR2, SIGTERM});
bool preempted();
void reset();
/// Restores the previous handlers of the given signals, or of all watched signals.
void restore();
void restore(const std::vector<int>& signals);

/// Watches the default signals while it lives, and then clears the flag for the next run.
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

/// Requeues the job and throws Preempted. All ranks must call it, once the run is saved.
[[noreturn]] void stop(const std::string& where, const Peers& peers, const Log& log);

}  // namespace preempt
}  // namespace autotrainer
#pragma GCC visibility pop
