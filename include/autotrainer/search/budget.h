#pragma once

#pragma GCC visibility push(default)
namespace autotrainer {

/// A budget says how long a search may take: "fast" (2 minutes), "balanced" (6), "max" (15) or a
/// number of seconds.
class Budget {
 public:
  Budget(double seconds);
  Budget(int seconds) : Budget(static_cast<double>(seconds)) {}
  Budget(const char* name);
  Budget(bool) = delete;  ///< A bool is refused, since `true` would mean one second.

  double seconds() const { return seconds_; }

 private:
  double seconds_;
};

}  // namespace autotrainer
#pragma GCC visibility pop
