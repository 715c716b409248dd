#pragma once

// Declares Experiment, which times a training step under different settings, and Subject, the
// interface that such a step implements.

#include <exception>
#include <functional>
#include <optional>
#include <stdexcept>
#include <string>

#include "autotrainer/base/clock.h"
#include "autotrainer/base/statistics.h"
#include "autotrainer/search/parity.h"
#include "autotrainer/search/report.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// The error that says why a trial did not finish.
class TrialError : public std::runtime_error {
 public:
  TrialError(Status status, const std::string& reason)
      : std::runtime_error(reason), status_(status) {}

  static TrialError from_message(const std::string& message);
  static TrialError out_of_time();
  static TrialError interrupted();

  Status status() const { return status_; }

 private:
  Status status_;
};

struct Probe {
  bool without_dropout = false;
  double weight_noise = 0;  ///< The largest relative change, up or down, to apply to each weight.
};

struct Timing {
  double seconds_per_step = 0;
  double data_share = 0;    ///< The fraction of the time spent waiting for data.
  double update_share = 0;  ///< The fraction spent in the optimizer's step, or 0 if unknown.
};

/// A training step that the Python or C++ side offers for measuring. Every `apply` starts from the
/// same weights, random numbers and batches, and is followed by `undo`, also after an error.
class Subject {
 public:
  virtual ~Subject() = default;

  /// Puts the settings into effect. After `seconds`, the subject should start no further step. It
  /// never cuts one short.
  virtual void apply(const Settings& settings, double seconds) = 0;
  /// Runs one forward and backward pass on the example batch, and returns its loss and gradients.
  virtual Fingerprint probe(const Probe& probe) = 0;
  /// Runs whole steps and waits for the device. Returns the seconds spent waiting for data.
  virtual double advance(int steps) = 0;
  /// Returns the cost of the last `advance`. A subject that knows more than the clock overrides it.
  virtual Timing assess(const Timing& clocked) { return clocked; }
  virtual void undo() = 0;

  /// Converts an error from the calls above into a TrialError. Rethrows one that must end the
  /// search.
  virtual TrialError explain(const std::exception_ptr& error);
};

/// Measures a Subject, and takes care of warm-up, timing, the deadline, Ctrl-C and clean-up.
class Experiment {
 public:
  struct Block {
    int warmup;
    int steps;
  };

  struct PairedTiming {
    Comparison comparison = {};
    std::vector<double> reference_seconds = {};
    double candidate_data_share = 0;
  };

  Experiment(Subject& subject, Clock clock);

  double elapsed() const { return clock_() - start_; }
  /// Sets the `elapsed` time after which work fails as out of time.
  void set_deadline(double elapsed) { deadline_ = elapsed; }

  /// Runs `work`, and returns its error, if any, instead of throwing it.
  std::optional<TrialError> attempt(const std::function<void()>& work);

  Fingerprint probe(const Settings& settings, const Probe& probe = {});

  Timing time(const Settings& settings, const Block& block);

  /// Finds how many steps last `block_seconds`. Every later timing takes that many.
  Timing calibrate(const Settings& settings, double block_seconds, int most_steps = 4096);

  /// Runs the batches that will be timed, so that each of their shapes is compiled.
  void rehearse(const Settings& reference, const Settings& candidate);

  /// Times the two in turns until the verdict is clear, or for about `seconds`.
  PairedTiming compare(const Settings& reference, const Settings& candidate, double seconds);

  /// Returns the fewest seconds that `compare` is expected to take.
  double shortest_comparison() const;

  /// Returns the steps with which both settings are warmed up and timed.
  Block block_for(const Settings& a, const Settings& b) const;

 private:
  void check_limits() const;
  void run(const Settings& settings, const std::function<void()>& work);
  Timing time_steps(int steps);

  Subject& subject_;
  Clock clock_;
  double start_;
  double deadline_;
  int steps_ = 1;
  double block_cost_ = 0;
};

}  // namespace autotrainer
#pragma GCC visibility pop
