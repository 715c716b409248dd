#pragma once

// Pairs the timings of a reference and a candidate, so that like is compared with like.

#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "autotrainer/base/statistics.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// One timing of the part of a step that a candidate changes.
struct Sample {
  double seconds = 0;
  double other_seconds = 0;  ///< The time of the rest of the step; infinite outside any step.
  double work = 1;           ///< The size of the step's inputs, by which its time is divided.
  std::uint64_t kind = 0;    ///< Only steps of one kind are compared with each other.
};

/// What a candidate gains where it is used.
struct Gain {
  double of_part = 1;  ///< The speedup of its part.
  double of_step = 1;
  double seconds = 0;  ///< The time that it saves in each use, which is negative if it is slower.
};

/// Returns the gain of making a part of `seconds` faster by `speedup`.
Gain gain_of(double speedup, double seconds, double other_seconds);

/// Timings in rounds. A round has a block of steps with the candidate and a block without, and
/// gives one ratio, since a burst of noise affects all steps of a block alike.
class PairedTimings {
 public:
  /// Pairs the sample with the latest one of the same kind from the other side, if there is one.
  void add(bool is_candidate, const Sample& sample);
  /// A round's ratio is the median of its pairs. Batches from workers come in bursts, and need
  /// `by_mean` instead.
  void end_round(bool by_mean);
  /// Takes over a round of an earlier run.
  void add_round(double log_ratio);

  const Comparison& comparison() const { return comparison_; }
  Gain gain() const;

 private:
  struct Waiting {
    Sample sample;
    int round;
  };

  std::map<std::pair<bool, std::uint64_t>, std::vector<Waiting>> unpaired_;
  std::vector<std::pair<Sample, Sample>> pairs_;  ///< This round's, with the reference first.
  std::vector<double> seconds_;                   ///< The reference's time in each round.
  std::vector<double> other_seconds_;
  Comparison comparison_;
  int round_ = 0;
};

}  // namespace autotrainer
#pragma GCC visibility pop
