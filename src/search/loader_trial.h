#pragma once

// Declares one measurement of a workload's input pipeline, made in this process or in a fresh one.

#include <filesystem>
#include <functional>
#include <optional>

#include "autotrainer/plan/traits.h"
#include "autotrainer/search/experiment.h"
#include "launch/launcher.h"
#include "search/profile.h"

#pragma GCC visibility push(default)
namespace autotrainer {

struct WorkloadTraits {
  LoaderTraits loader = {};
  std::int64_t samples = 0;  ///< The size of the data set; 0 if it has no length.
  std::int64_t batch_size = 1;
  int threads = 1;
  bool threads_set_by_user = false;
  /// Whether the data is images, whose pixels the native loader may change by one level.
  bool images = false;
  std::int64_t device_bytes = 0;  ///< The GPU's memory; 0 on a CPU.
};

struct DeviceMemory {
  std::int64_t resting_bytes = 0;
  std::int64_t peak_bytes = 0;
};

/// A data set, model and training step to measure. Each `apply` begins an epoch of a new loader.
/// With persistent workers an epoch of one batch comes first, so that their start is timed
/// separately.
class WorkloadSubject : public Subject {
 public:
  virtual WorkloadTraits traits() = 0;
  /// These two functions report on the steps since the last `apply`.
  virtual std::vector<StepTime> step_times() = 0;
  virtual DeviceMemory device_memory() = 0;
};

struct TrialRequest {
  Knobs knobs = {};
  /// The settings to time `knobs` against, in turns. Without them, `knobs` is only profiled.
  std::optional<Knobs> reference = {};
  int steps = 100;
  int warmup = 10;
  double seconds = 900;
  /// The limits on host and device memory, in bytes; 0 is no limit. A trial that needs more fails.
  std::int64_t memory_limit = 0;
  std::int64_t device_limit = 0;
};

struct Outcome {
  Status status = Status::baseline;
  std::string reason = {};
  Profile profile = {};  ///< The profile of the request's `knobs`, as far as they ran.
  double speedup = 0;    ///< The speedup over the reference; 0 if there was no comparison.
  WorkloadTraits traits = {};
};

/// Profiles the subject with these settings. Throws the subject's errors, and std::invalid_argument
/// for invalid step counts.
Profile profile(WorkloadSubject& subject, const Knobs& knobs, int steps, int warmup,
                const Clock& clock = steady_seconds);

void check_steps(int steps, int warmup);

/// Runs one request. An error while profiling is thrown, and an error in a comparison is
/// returned in the outcome.
Outcome carry_out(WorkloadSubject& subject, const TrialRequest& request,
                  const Clock& clock = steady_seconds);

/// Returns the reason to report for a trial that was ended by its time limit.
std::string out_of_time_after(double seconds);

using TrialRunner = std::function<Outcome(const TrialRequest&)>;

/// Returns a TrialRunner that runs `command`, with `folder` as its last argument, for each request.
/// That program calls `serve`. It is killed with its workers when its time is up, and by Ctrl-C.
TrialRunner in_fresh_processes(Command command, std::filesystem::path folder);

/// Carries out the request in `folder` and leaves the outcome there.
void serve(const TrialRunner& runner, const std::filesystem::path& folder);

}  // namespace autotrainer
#pragma GCC visibility pop
