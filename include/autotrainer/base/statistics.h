#pragma once

// Declares the statistics that decide whether a candidate is faster than a reference.

#include <cstdint>
#include <string>
#include <vector>

#pragma GCC visibility push(default)
namespace autotrainer {

/// The speedup that a candidate must exceed to win.
inline constexpr double kLeastSpeedup = 1.03;

double median(std::vector<double> values);

enum class Verdict : std::uint8_t { undecided, faster, not_faster };

/// Timings of a reference and a candidate, taken in turns. Ratios within a round cancel the
/// machine's drift, and their median ignores a stall.
class Comparison {
 public:
  void add(double reference_seconds, double candidate_seconds);

  int rounds() const { return static_cast<int>(log_ratios_.size()); }
  const std::vector<double>& log_ratios() const { return log_ratios_; }
  double speedup() const;
  /// Returns the relative uncertainty of `speedup`, at about 95% confidence.
  double noise() const;
  /// Returns whether the speedup exceeds both kLeastSpeedup and the noise.
  bool wins() const;
  /// Returns the result so far, which is `undecided` while more rounds are worth their time.
  Verdict verdict() const;
  /// Returns the result as text, such as "+2.1% with 4.0% of noise".
  std::string describe() const;

 private:
  std::vector<double> log_ratios_;
};

}  // namespace autotrainer
#pragma GCC visibility pop
