#pragma once

// Coordinates ranks that each run trials at their own pace, as in Python's search.

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "autotrainer/base/log.h"
#include "autotrainer/base/peers.h"

#pragma GCC visibility push(default)
namespace autotrainer {

/// Counters that all ranks share, such as those of a process group's store.
struct SharedCounters {
  /// Adds to a counter, which begins at 0, and returns its new value.
  std::function<std::int64_t(const std::string& name, std::int64_t amount)> add = {};
  /// Waits between two looks at a counter.
  std::function<void(double seconds)> sleep = {};
};

/// Lets ranks take turns, stop one another and end a search together. They wait by polling
/// counters, since one trial may take longer than a collective's time limit.
class SearchCoordinator {
 public:
  /// A single rank needs no counters. With `stops_on_signal`, a watched signal stops all ranks.
  SearchCoordinator(Peers peers, SharedCounters counters, bool stops_on_signal);

  const Peers& peers() const { return peers_; }

  /// Calls `work` while no other rank is inside `in_turn`.
  void in_turn(const std::function<void()>& work);
  /// Waits until every rank has called it.
  void barrier();

  /// Asks every rank to stop searching.
  void stop();
  bool is_stopped();

  /// Ends this rank's search after an error, which the other ranks' `finish` then throws.
  void fail(const std::string& error);
  /// Ends this rank's search, and waits for the others. Throws the error of a rank that failed, or
  /// Preempted if the search was stopped.
  void finish(const Log& log);

 private:
  std::int64_t add(const std::string& name, std::int64_t amount) const;
  void await(const std::string& name, std::int64_t count);
  std::vector<std::string> gather_endings(const std::optional<std::string>& error);

  Peers peers_;
  SharedCounters counters_;
  bool stops_on_signal_;
  bool stopped_ = false;
  std::int64_t arrivals_ = 0;
};

}  // namespace autotrainer
#pragma GCC visibility pop
