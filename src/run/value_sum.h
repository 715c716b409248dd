#pragma once

// A checksum of a data set's values, by which a resumed run notices that they were edited.

#include <cstdint>
#include <span>
#include <string>

#include "autotrainer/base/log.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// Sums values with weights that follow from their places. Whole numbers count exactly. Real ones
/// count within a tolerance, since another CPU may round the same preprocessing differently.
class ValueSum {
 public:
  void add(std::span<const double> values);
  void add(std::span<const std::int64_t> values);

  /// Returns a line for an Identity. `what` names the values, as in "tensor 1 of all samples".
  std::string line(const std::string& what) const;

 private:
  std::uint64_t next_weight();

  std::uint64_t count_ = 0;
  std::uint64_t whole_ = 0;
  double real_ = 0;
  double squares_ = 0;
};

/// The samples that are summed however long it takes to read them.
constexpr std::int64_t kSamplesAlwaysSummed = 2048;

/// Returns whether to read all `samples`, if `read` of them took `seconds`. If not, it logs that
/// edits to the others will go unnoticed. `samples` is 0 for a stream of unknown length.
bool is_worth_summing(std::int64_t read, std::int64_t samples, double seconds, const Log& log);

/// Returns whether a line of an Identity is a ValueSum's.
bool is_sum_line(const std::string& line);

/// Returns the name of the values that two lines of ValueSum both describe and disagree on, or
/// else an empty string.
std::string edited_values(const std::string& stored, const std::string& now);

}  // namespace autotrainer
#pragma GCC visibility pop
