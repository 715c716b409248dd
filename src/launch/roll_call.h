#pragma once

#include <string>
#include <vector>

#include "autotrainer/base/finding.h"
#include "autotrainer/system/job.h"

namespace autotrainer {

/// Who has come to a rendezvous. Each rank appends its `entry` to one text that all can read.
class RollCall {
 public:
  explicit RollCall(Job job) : job_(std::move(job)) {}

  /// Where this rank connects: loopback, unless ranks or torchrun's store may be elsewhere.
  std::string host() const;
  std::string entry() const;

  /// Whether all are there. Throws if the entries are not those of one job.
  bool read(const std::string& entries);

  /// What this rank has been waiting for. `obstacle` is why the store cannot be reached, if so.
  Finding waiting(int seconds, const std::string& obstacle) const;
  Finding cannot_listen(const std::string& cause) const;

 private:
  std::string address() const;

  Job job_;
  std::vector<bool> present_;  ///< Empty until the store has answered.
};

}  // namespace autotrainer
