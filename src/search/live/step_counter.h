#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#pragma GCC visibility push(default)
namespace autotrainer {

/// Counts a run's steps, and keeps a history of their times in memory that does not grow.
class StepCounter {
 public:
  /// Counts steps that have ended by the time `now`. Returns the mean time of one of them.
  double add(std::int64_t steps, double now);

  std::int64_t steps() const { return steps_; }
  /// Returns the time from the end of the first step to the end of the last.
  double seconds() const { return last_time_ - first_time_; }
  /// Returns points of the steps so far, each with the mean time of a step since the one before.
  std::vector<std::pair<std::int64_t, double>> history() const;

 private:
  std::int64_t steps_ = 0;
  double first_time_ = 0;
  double last_time_ = 0;
  std::vector<std::pair<std::int64_t, double>>
      marks_;  ///< Steps, and the time at which they ended.
};

}  // namespace autotrainer
#pragma GCC visibility pop
