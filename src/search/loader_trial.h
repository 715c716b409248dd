#pragma once

// One measurement of a workload's input pipeline, in this process or in a fresh one.

#include <filesystem>
#include <functional>
#include <optional>

#include "autotrainer/plan/traits.h"
#include "autotrainer/search/experiment.h"
#include "launch/launcher.h"
#include "search/profile.h"

namespace autotrainer {

struct WorkloadTraits {
  LoaderTraits loader = {};
  std::int64_t samples = 0;  ///< 0 if it has no length.
  std::int64_t batch_size = 1;
  int threads = 1;
  bool threads_set_by_user = false;
  bool images = false;            ///< Whether the native loader may differ by a level of a pixel.
  std::int64_t device_bytes = 0;  ///< The GPU's memory; 0 on a CPU.
};

struct DeviceMemory {
  std::int64_t resting_bytes = 0;
  std::int64_t peak_bytes = 0;
};

/// A data set, model and step. Each `apply` begins an epoch of a new loader; with persistent
/// workers, after an epoch of one batch, so that their start is seen apart.
class WorkloadSubject : public Subject {
 public:
  virtual WorkloadTraits traits() = 0;
  /// These two are of the steps since `apply`.
  virtual std::vector<StepTime> step_times() = 0;
  virtual DeviceMemory device_memory() = 0;
};

struct Assignment {
  Knobs knobs = {};
  /// Without one, `knobs` are profiled. With one, the two are timed in turns.
  std::optional<Knobs> reference = {};
  int steps = 100;
  int warmup = 10;
  double seconds = 900;
  /// Knobs that need more than these fail. 0 is no limit.
  std::int64_t memory_limit = 0;
  std::int64_t device_limit = 0;
};

struct Outcome {
  Status status = Status::baseline;
  std::string reason = {};
  Profile profile = {};  ///< Of the assignment's `knobs`, as far as they ran.
  double speedup = 0;    ///< Over the reference; 0 if they were not compared.
  WorkloadTraits traits = {};
};

/// Throws the subject's errors, and std::invalid_argument for steps that make no profile.
Profile profile(WorkloadSubject& subject, const Knobs& knobs, int steps, int warmup,
                const Clock& clock = steady_seconds);

void check_steps(int steps, int warmup);

/// An error in a profile passes through. One in a comparison is data.
Outcome carry_out(WorkloadSubject& subject, const Assignment& assignment,
                  const Clock& clock = steady_seconds);

/// The reason of a trial that was ended by its time limit.
std::string out_of_time_after(double seconds);

using Bench = std::function<Outcome(const Assignment&)>;

/// Runs `command` and then `folder`, its last argument, for each assignment. That program calls
/// `serve`. It is killed with its workers when its time is up, and by Ctrl-C.
Bench in_fresh_processes(Command command, std::filesystem::path folder);

/// Carries out the assignment in `folder` and leaves the outcome there.
void serve(const Bench& bench, const std::filesystem::path& folder);

}  // namespace autotrainer
