#pragma once

// Judges a kernel by operator calls that ran both on torch's kernel and on ours.

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "autotrainer/plan/settings.h"
#include "search/tuner/paired_timings.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// This ends the part of a kind's name that all calls of one technique and operator share.
inline constexpr std::string_view kEndOfFamily = ": ";

/// One operator call that ran both ways. The run used torch's result.
struct CallTiming {
  std::string key;   ///< The technique.
  std::string kind;  ///< Its family, and the size classes of its tensors.
  double stock_seconds = 0;
  double own_seconds = 0;    ///< It is 0 if enough calls of this kind had run both ways.
  std::string fault = {};    ///< How our result differed from torch's; empty if it agreed.
  double extra_seconds = 0;  ///< All that the call has cost beyond torch's kernel.
};

/// Runs some steps in which these techniques' kernels run beside torch's wherever they are on, and
/// returns those calls.
using CallTimer = std::function<std::vector<CallTiming>(const std::set<std::string>& keys,
                                                        const std::function<void()>& run_steps)>;

/// Returns the timer, which the library that has the kernels sets while it loads.
CallTimer& call_timer();

/// Each kind of call is decided by itself, and is then no longer timed.
class CallTimings {
 public:
  void add(const CallTiming& call);
  void end_step(double seconds);
  /// Opens the timings again for kinds that are new, as they are after a change of layout or type.
  void reopen();

  bool empty() const { return kinds_.empty(); }
  /// Returns whether steps have run that made no call for the kernel.
  bool was_idle() const { return steps_ > 0 && empty(); }
  /// Returns whether further steps could hardly change the decisions.
  bool is_decided() const { return is_decided_; }
  /// Returns whether the kernel serves each kind that is decided. Once all are, it also answers for
  /// each family, whose answer holds for the kinds that were never timed.
  const CallChoices& choices() const { return choices_; }
  /// Returns the gain from the kinds on which the kernel is faster, in a step of which other
  /// kernels save these seconds.
  Gain gain(double saved_by_others = 0) const;

 private:
  struct Kind {
    std::vector<double> ratios;
    double stock_seconds = 0;
    int first_step = 0;
    int last_step = 0;

    double seconds_in_step() const { return stock_seconds / (last_step - first_step + 1); }
    std::optional<bool> verdict() const;
  };

  void decide_the_rest();

  std::map<std::string, Kind> kinds_;
  CallChoices choices_;
  std::vector<double> step_seconds_;  ///< Those since the last opening.
  int steps_ = 0;
  bool is_decided_ = false;
};

}  // namespace autotrainer
#pragma GCC visibility pop
