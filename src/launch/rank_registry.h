#pragma once

#include <string>
#include <vector>

#include "autotrainer/base/finding.h"
#include "autotrainer/system/job.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// Tracks which ranks have reached a rendezvous. Each rank appends its `entry` to one text that all
/// can read.
class RankRegistry {
 public:
  explicit RankRegistry(Job job) : job_(std::move(job)) {}

  /// Returns the host that this rank connects to. That is loopback, unless other ranks or
  /// torchrun's store may be elsewhere.
  std::string host() const;
  std::string entry() const;

  /// Reads the entries and returns whether every rank is present. Throws if they are not those of
  /// one job.
  bool read(const std::string& entries);

  /// Returns a warning that says what this rank is waiting for. `obstacle` is why the store cannot
  /// be reached, or empty.
  Finding waiting(int seconds, const std::string& obstacle) const;
  Finding cannot_listen(const std::string& cause) const;

 private:
  std::string address() const;

  Job job_;
  /// Whether each rank has arrived; empty until the store has answered.
  std::vector<bool> present_;
};

}  // namespace autotrainer
#pragma GCC visibility pop
