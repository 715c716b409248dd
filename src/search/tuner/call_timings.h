#pragma once

// Judges a kernel by operator calls that ran both on torch's kernel and on ours.

#include <map>
#include <set>
#include <string>
#include <vector>

#include "search/tuner/paired_timings.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// One operator call that ran both ways. The run used torch's result.
struct CallTiming {
  std::string key;   ///< The technique.
  std::string kind;  ///< The operator, and the size classes of its tensors.
  double stock_seconds = 0;
  double own_seconds = 0;    ///< It is 0 if enough calls of this kind had run both ways.
  std::string fault = {};    ///< How our result differed from torch's; empty if it agreed.
  double extra_seconds = 0;  ///< All that the call has cost beyond torch's kernel.
};

class CallTimings {
 public:
  void add(const CallTiming& call);
  void end_step(double seconds);

  int steps() const { return steps_; }
  bool empty() const { return kinds_.empty(); }
  /// Returns whether further steps could hardly change the decisions.
  bool is_decided() const;
  /// Returns the kinds of call on which the kernel is no faster than torch's.
  std::set<std::string, std::less<>> refused() const;
  /// Returns the gain in a step, from the kinds on which it is faster.
  Gain gain() const;

 private:
  struct Kind {
    std::vector<double> ratios;
    double stock_seconds = 0;

    bool wins() const { return median(ratios) > kLeastSpeedup; }
  };

  std::map<std::string, Kind> kinds_;
  std::vector<double> step_seconds_;
  int steps_ = 0;
};

}  // namespace autotrainer
#pragma GCC visibility pop
