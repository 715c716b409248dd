#pragma once

namespace autotrainer {

/// How long a search may take: "fast" (2 minutes), "balanced" (6), "max" (15) or seconds.
class Budget {
 public:
  Budget(double seconds);
  Budget(int seconds) : Budget(static_cast<double>(seconds)) {}
  Budget(const char* name);
  Budget(bool) = delete;  ///< `true` would be one second.

  double seconds() const { return seconds_; }

 private:
  double seconds_;
};

}  // namespace autotrainer
