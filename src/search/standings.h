#pragma once

// Keeps track of which trial of a search leads, and of each trial's speedup over the baseline.

#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "autotrainer/search/report.h"

namespace autotrainer {

/// The leaders of a search, and the speedups of its rows. Row 0 is the baseline. A row is timed
/// against the leader of its time, so its speedup follows any later correction of that leader's.
class Standings {
 public:
  std::size_t leader() const { return leaders_.back(); }

  /// Records a row's speedup over the present leader. A row that `wins` takes the lead.
  void add(std::size_t row, double over_leader, bool wins);

  /// Records the leader's second win, against the baseline. The leaders before it share the
  /// correction, so that none of them ends above it.
  void confirm(double over_baseline);

  /// Gives the lead back to the previous leader. `over_baseline` is the second timing, if any.
  void withdraw(std::optional<double> over_baseline);

  /// Returns a row's speedup over the baseline, or no value if it was not timed.
  std::optional<double> speedup(std::size_t row) const;

  /// Marks a row as unconfirmed if it lost but measured above the leader, as "not faster" would
  /// contradict its ratio.
  void qualify(std::size_t row, Status& status, std::string& reason) const;

 private:
  struct Timed {
    std::size_t reference;
    double ratio;
  };

  std::vector<std::size_t> leaders_ = {0};
  std::map<std::size_t, Timed> rows_;
};

}  // namespace autotrainer
